loadData().then((data) => {
  const references = [];
  for (const [question, steps] of data.questions) {
    for (const [id, step, judgements] of steps) references[id] = { question, step, judgements };
  }
  const rules = [...new Set(data.solutions[0].arms.flatMap((arm) => Object.keys(arm.first)))];
  const isLabelled = data.solutions[0].label !== null;
  const getSelectedArms = () => [...new Set([getSelectedIndex("first"), getSelectedIndex("second")])];
  // Option 0 is each arm's first rule, which is also the fallback for an arm that lacks the selected rule.
  const getRule = ({ first }) => [rules[getSelectedIndex("rule") - 1], ...Object.keys(first)].find((rule) => rule in first);
  const getFirstError = (result) => result.first[getRule(result)];
  const isCorrect = (solution, control) => getFirstError(solution.arms[getSelectedIndex(control)]) === solution.label;
  const SPECIAL_PREDICTIONS = { "-1": "no error", "-2": "no answer", "-3": "passes the gold error, and its record ends there" };
  const formatPrediction = (index) => SPECIAL_PREDICTIONS[index] ?? `step ${index}`;
  const OUTCOMES = {
    "all": () => true,
    "first right, second wrong": (first, second) => first && !second,
    "first wrong, second right": (first, second) => !first && second,
    "both wrong": (first, second) => !first && !second,
    "both right": (first, second) => first && second,
  };

  function addReferences(cell, referenceIds, arm) {
    const details = addElement(cell, "details");
    addElement(details, "summary", `References (${referenceIds.length})`);
    for (const reference of referenceIds.map((id) => references[id])) {
      if (!reference) {
        addElement(details, "div", "The pool is not among these files.");
        continue;
      }
      addElement(details, "div", `Question: ${reference.question}`, "maths");
      addElement(details, "div", `Step: ${reference.step}`, "maths");
      addElement(details, "div", reference.judgements[data.arms[arm].style].trim());
    }
  }

  function addVerdict(parent, solution, arm, index) {
    const result = solution.arms[arm];
    const { shown: referenceIds = [], ...scores } = result.steps[index] ?? {};
    const cell = addElement(parent, "div");
    const scoreTexts = Object.entries(scores).map(([name, value]) => `${name} ${value.toFixed(2)}`);
    addElement(cell, "b", `${data.arms[arm].name}${getFirstError(result) === index ? ", first error" : ""}: `);
    cell.append(scoreTexts.join(", ") || (result.critiques ? "see its critique" : "no score"));
    const getMinScore = () => Math.min(...data.arms[arm].rules[getRule(result)].map((name) => scores[name]));
    if (scoreTexts.length) cell.style.background = getScoreColor(getMinScore());
    if (referenceIds.length) addReferences(cell, referenceIds, arm);
  }

  function addCritiques(container, critiques) {
    critiques.forEach(({ text, index, finished }, position) => {
      const details = addElement(container, "details");
      details.open = position === 0;
      const counter = critiques.length > 1 ? ` ${position + 1} of ${critiques.length}` : "";
      addElement(details, "summary", `Critique${counter}: ${finished ? formatPrediction(index) : "cut off"}`);
      addElement(details, "div", text ?? "This page has no room for it. It is in the arm's scores.jsonl.", "maths");
    });
  }

  function renderItem(container, solution) {
    if (isLabelled) addElement(addElement(container, "div"), "b", `Gold: ${formatPrediction(solution.label)}`);
    for (const arm of getSelectedArms()) {
      const prediction = getFirstError(solution.arms[arm]);
      const line = addElement(container, "div", `${data.arms[arm].label}: ${formatPrediction(prediction)}`);
      if (isLabelled) addCorrectnessMark(line, prediction === solution.label);
      addCritiques(container, solution.arms[arm].critiques ?? []);
    }
    addElement(addElement(container, "p"), "div", solution.problem ?? "", "maths");
    const stepCount = Math.max(...getSelectedArms().map((arm) => solution.arms[arm].steps.length));
    (solution.steps ?? Array(stepCount).fill("")).forEach((text, index) => {
      const isGold = solution.label === index || (solution.gold?.[index] ?? "none") !== "none";
      const step = addElement(container, "div", "", isGold ? "step gold" : "step");
      addElement(step, "b", `Step ${index}${isGold ? ": gold error" : ""}`);
      addElement(step, "div", text, "maths");
      const row = addElement(step, "div", "", "verdicts");
      for (const arm of getSelectedArms()) addVerdict(row, solution, arm, index);
    });
  }

  function matchesFilters(solution) {
    const hasDisagreement = new Set(getSelectedArms().map((arm) => getFirstError(solution.arms[arm]))).size > 1;
    const outcome = Object.values(OUTCOMES)[getSelectedIndex("outcome")];
    return (hasDisagreement || !getById("disagree").checked) && outcome(isCorrect(solution, "first"), isCorrect(solution, "second"));
  }

  for (const id of ["first", "second"]) setOptions(id, data.arms.map((arm) => arm.label));
  setOptions("rule", ["the leading one", ...rules]);
  setOptions("outcome", Object.keys(OUTCOMES));
  getById("second").selectedIndex = Math.min(1, data.arms.length - 1);
  getById("disagree").checked = true;
  getById("disagree").checked = data.solutions.some(matchesFilters);
  getById("rule").parentNode.hidden = rules.length === 1;
  getById("outcome").parentNode.hidden = !isLabelled;
  const [settings, filters] = [["first", "second", "rule"], ["outcome", "disagree"]];
  initBrowser({ items: data.solutions, noun: "solutions", settings, filters, matchesFilters, renderItem });
});
