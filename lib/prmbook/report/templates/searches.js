loadData().then((data) => {
  const searches = data.problems[0].searches;
  const methods = [...new Set(searches.map((search) => search.method))];
  const budgets = [...new Set(searches.map((search) => search.budget))].sort((a, b) => a - b);
  const OUTCOMES = { all: () => true, right: (search) => search.correct, wrong: (search) => !search.correct };
  const getMethod = () => methods[getSelectedIndex("method")];
  const getBudget = () => budgets[getSelectedIndex("budget")];
  // Undefined if the method has no run at the budget: the budget is too small for it, or it is part of the ablation.
  const findSearch = (problem) => problem.searches.find(({ method, budget }) => method === getMethod() && budget === getBudget());

  function describeMissingRun() {
    if (findSearch(data.problems[0])) return "";
    return `No run: ${getMethod()} has no run at a budget of ${getBudget()} tokens.`;
  }

  // For a method without tree statistics, the nodes are the sampled steps, with any scores that it requested.
  function formatStatistics(node) {
    if ("visits" in node) return [`N = ${node.visits}`, `Q = ${node.value.toFixed(2)}`];
    return node.score == null ? [] : [`score ${node.score.toFixed(2)}`];
  }

  function addTree(container, search) {
    const nodes = [{ list: addElement(container, "ul", "", "tree"), depth: 0, isChosen: true }];
    for (const node of search.tree.slice(1)) {
      const parent = nodes[node.parent];
      const isChosen = parent.isChosen && search.steps[parent.depth] === node.text;
      const item = addElement(parent.list, "li");
      const step = addElement(item, "div", "", isChosen ? "scored chosen" : "scored");
      addElement(step, "div", node.text, "maths");
      addElement(step, "small", [...formatStatistics(node), ...(isChosen ? ["chosen"] : [])].join(", "));
      nodes.push({ list: addElement(item, "ul"), depth: parent.depth + 1, isChosen });
    }
  }

  function renderItem(container, problem) {
    const search = findSearch(problem);
    addProblem(container, problem);
    const tokenUsage = `${search.policy_tokens + search.grader_tokens} of ${search.budget} tokens`;
    const summary = addElement(container, "p", `With ${tokenUsage}, ${search.method} answered ${search.answer ?? "nothing"}`);
    addCorrectnessMark(summary, search.correct);
    addElement(container, "h3", "The chosen path");
    for (const text of search.steps) addElement(addElement(container, "div", "", "scored chosen"), "div", text, "maths");
    if (search.tree?.length > 1) {
      addElement(container, "h3", "The tree");
      addTree(container, search);
    } else addElement(container, "p", "This run kept no tree for this method.");
  }

  setOptions("method", methods);
  setOptions("budget", budgets);
  setOptions("outcome", Object.keys(OUTCOMES));
  const atLargestBudget = searches.filter((search) => search.budget === budgets.at(-1));
  const initial = atLargestBudget.find((search) => search.tree?.length > 1) ?? atLargestBudget[0];
  getById("method").selectedIndex = methods.indexOf(initial.method);
  getById("budget").selectedIndex = budgets.length - 1;
  const matchesFilters = (problem) => Object.values(OUTCOMES)[getSelectedIndex("outcome")](findSearch(problem));
  const [settings, filters] = [["method", "budget"], ["outcome"]];
  initBrowser({ items: data.problems, noun: "problems", settings, filters, matchesFilters, renderItem, describeMissingRun });
});
