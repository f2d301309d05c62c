loadData().then((data) => {
  const stepGraders = data.graders.filter((name) => name !== data.orm);
  const hasOrm = data.graders.includes(data.orm);
  const getGrader = () => stepGraders[getSelectedIndex("grader")];
  // A candidate that is too long for a grader has no score, and ranks last.
  const getScore = (candidate, name) => candidate.graders[name]?.score ?? -Infinity;
  const isSuspect = (candidate) => candidate.correct && candidate.graders[getGrader()]?.rejects;

  // All candidates with the top score, since there can be a tie.
  function getTopCandidates(problem, name) {
    const best = Math.max(...problem.candidates.map((candidate) => getScore(candidate, name)));
    return problem.candidates.filter((candidate) => getScore(candidate, name) === best);
  }

  const OUTCOMES = { "all": () => true, "some right, some wrong": (problem) => problem.right > 0 && problem.right < problem.total };
  if (stepGraders.length) {
    OUTCOMES["the step grader misses a right one"] = (problem) =>
      problem.right > 0 && !getTopCandidates(problem, getGrader()).some((candidate) => candidate.correct);
    OUTCOMES["suspect reasoning"] = (problem) => problem.candidates.some(isSuspect);
  }
  if (stepGraders.length && hasOrm) {
    OUTCOMES["the two graders disagree"] = (problem) =>
      !getTopCandidates(problem, getGrader()).some((candidate) => getTopCandidates(problem, data.orm).includes(candidate));
  }

  function addSteps(parent, candidate) {
    const grading = candidate.graders[getGrader()];
    const rewards = grading && !grading.no_verdict ? grading.rewards : [];
    const isAligned = rewards.length === candidate.steps.length; // a file may have split its steps differently
    candidate.steps.forEach((text, index) => {
      const step = addElement(parent, "div", "", "scored");
      addElement(step, "div", text, "maths");
      if (!isAligned) return;
      step.style.background = getScoreColor(rewards[index]);
      addElement(step, "small", `step reward ${rewards[index].toFixed(2)}`);
    });
    if (rewards.length && !isAligned) addElement(parent, "small", `Recorded step scores: ${rewards.join(", ")}`);
  }

  function addCandidate(container, candidate, topByGrader) {
    const details = addElement(container, "details");
    const summary = addElement(details, "summary", candidate.answer === null ? "No answer found" : `Answer ${candidate.answer}`);
    addCorrectnessMark(summary, candidate.correct);
    const notes = [];
    if (!candidate.finished) notes.push("truncated");
    if (isSuspect(candidate)) notes.push("suspect reasoning");
    if (candidate.count > 1) notes.push(`${candidate.count} times`);
    for (const [name, [scoreLabel, top]] of Object.entries(topByGrader)) {
      const rankNote = top.includes(candidate) ? (top.length > 1 ? ", tied for the top" : ", the top") : "";
      const { score, no_verdict: hasNoVerdict } = candidate.graders[name];
      if (score === undefined) notes.push(`too long for grader ${name}`);
      else if (hasNoVerdict) notes.push(`no verdict from grader ${name}`);
      else notes.push(`${scoreLabel} ${score.toPrecision(3)}${rankNote}`);
    }
    summary.append(notes.map((note) => ` · ${note}`).join(""));
    details.addEventListener("toggle", () => addSteps(details, candidate), { once: true });
    return details;
  }

  function renderItem(container, problem) {
    addProblem(container, problem);
    const topByGrader = Object.create(null);
    if (getGrader()) topByGrader[getGrader()] = ["product of step rewards", getTopCandidates(problem, getGrader())];
    if (hasOrm) topByGrader[data.orm] = ["outcome score", getTopCandidates(problem, data.orm)];
    const shownCount = problem.candidates.reduce((sum, candidate) => sum + candidate.count, 0);
    const omissionNote = shownCount < problem.total ? ` To keep this page small, ${shownCount} are shown.` : "";
    addElement(container, "p", `${problem.right} of ${problem.total} candidates are right.${omissionNote}`);
    const rankingGrader = getGrader() ?? data.orm;
    const ranked = problem.candidates.toSorted((a, b) => getScore(b, rankingGrader) - getScore(a, rankingGrader) || 0);
    ranked.map((candidate) => addCandidate(container, candidate, topByGrader))[0].open = true;
  }

  setOptions("grader", stepGraders);
  setOptions("outcome", Object.keys(OUTCOMES));
  getById("grader").parentNode.hidden = stepGraders.length < 2;
  const matchesFilters = (problem) => Object.values(OUTCOMES)[getSelectedIndex("outcome")](problem);
  initBrowser({ items: data.problems, noun: "problems", settings: ["grader"], filters: ["outcome"], matchesFilters, renderItem });
});
