// Text from data becomes only text nodes or KaTeX input. MathML needs no fonts or style sheet.

// Parsing

const OPENING = /\\\$|\$\$|\$|\\\[|\\\(|\\begin\{([a-zA-Z]+\*?)\}|\\[a-zA-Z]+/g;
const CLOSING = { "$$": "$$", "\\[": "\\]", "\\(": "\\)" };

// "$5 and $6" is money, and "$ x $" is maths.
function isInlineMaths(before, content, after) {
  if (!content.trim() || /\d/.test(before) || /\n\s*\n/.test(content)) return false;
  if (/(?<!\\)\{$/.test(content)) return false; // the dollar sign of \boxed{$8}
  const hasNoPadding = !/^\s|\s$/.test(content);
  const hasCommand = /\\[a-zA-Z]|[\^_]/.test(content);
  const hasWords = /(^|\s)([a-zA-Z]{3,}|or|to|is|of|at|in)[,.]?(\s|$)/.test(content.replace(/\{[^{}]*\}/g, ""));
  const startsAsPrice = /^\s*\d/.test(content);
  if (/\d/.test(after) && !(hasNoPadding && hasCommand)) return false;
  if (hasNoPadding) return hasCommand || !(startsAsPrice && hasWords);
  if (startsAsPrice && /[-+*/=,(]\s*$/.test(content)) return false;
  return !hasWords || (hasCommand && !startsAsPrice);
}

// Return the end index of a bare command's arguments, such as those of \boxed{\frac{1}{2}}.
function findArgumentsEnd(text, start) {
  let [end, depth] = [start, 0];
  for (let index = start; index < text.length && (depth > 0 || text[index] === "{"); index++) {
    if (text[index] === "\\") index++;
    else if (text[index] === "{") depth++;
    else if (text[index] === "}" && --depth === 0) end = index + 1;
  }
  return end;
}

// Return `{ tex, display, end }` for the formula that `match` opens, or null if it opens none.
function parseFormula(text, match) {
  const [opening, environment] = match;
  const start = match.index + opening.length;
  if (opening === "\\$") return null;
  if (opening === "$") {
    const content = /^(?:\\[^]|[^$\\])*(?=\$)/.exec(text.slice(start, start + 4000))?.[0];
    const isMaths = content && isInlineMaths(text[match.index - 1] ?? "", content, text[start + content.length + 1] ?? "");
    return isMaths ? { tex: content, end: start + content.length + 1 } : null;
  }
  if (!environment && !CLOSING[opening]) {
    const end = findArgumentsEnd(text, start);
    return { tex: text.slice(match.index, end), end };
  }
  const closing = environment ? `\\end{${environment}}` : CLOSING[opening];
  const closingIndex = text.indexOf(closing, start);
  if (closingIndex < 0) return null;
  const end = closingIndex + closing.length;
  return { tex: environment ? text.slice(match.index, end) : text.slice(start, closingIndex), display: opening !== "\\(", end };
}

// Rendering

// Browsers ignore `mathvariant`, so letters are replaced by Unicode's math alphanumerics. A few lie outside their block.
const ALPHABETS = {
  "bold": [0x1d400, {}],
  "bold-italic": [0x1d468, {}],
  "script": [0x1d49c, { B: "ℬ", E: "ℰ", F: "ℱ", H: "ℋ", I: "ℐ", L: "ℒ", M: "ℳ", R: "ℛ", e: "ℯ", g: "ℊ", o: "ℴ" }],
  "fraktur": [0x1d504, { C: "ℭ", H: "ℌ", I: "ℑ", R: "ℜ", Z: "ℨ" }],
  "double-struck": [0x1d538, { C: "ℂ", H: "ℍ", N: "ℕ", P: "ℙ", Q: "ℚ", R: "ℝ", Z: "ℤ" }],
};
const LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

function patchMathML(formula) {
  for (const token of formula.querySelectorAll("[mathvariant]")) {
    const [firstCodePoint, exceptions] = ALPHABETS[token.getAttribute("mathvariant")] ?? [];
    if (!firstCodePoint || token.children.length) continue;
    const convertLetter = (letter) => exceptions[letter] ?? String.fromCodePoint(firstCodePoint + LETTERS.indexOf(letter));
    token.textContent = token.textContent.replace(/[a-zA-Z]/g, convertLetter);
  }
  for (const stack of formula.querySelectorAll("mover, munder")) {
    if (stack.lastChild.textContent !== "‾") continue;
    const wrapper = document.createElementNS(stack.namespaceURI, "mrow");
    wrapper.classList.add(stack.localName === "mover" ? "overline" : "underline");
    wrapper.append(stack.firstChild);
    stack.replaceWith(wrapper);
  }
  for (const table of formula.querySelectorAll("mtable[columnalign]")) {
    const alignments = table.getAttribute("columnalign").split(" ");
    for (const row of table.children) {
      const cells = [...row.children].filter((cell) => !cell.classList.length);
      cells.forEach((cell, column) => (cell.style.textAlign = `-webkit-${alignments[column % alignments.length]}`));
    }
  }
}

function renderFormula({ tex, display }) {
  const formula = document.createElement("span");
  // Outside a document these environments would number their lines, or be unknown.
  const normalizedTex = tex
    .replace(/\\(begin|end)\{(?:align|eqnarray)\*?\}/g, "\\$1{aligned}")
    .replace(/\\(begin|end)\{(?:gather|equation|multline)\*?\}/g, "\\$1{gathered}")
    .replace(/(?<!\\)(%|\$(?=\d))/g, "\\$1"); // models seldom escape a percentage or a price
  try {
    const options = { displayMode: !!display, output: "mathml", strict: false, maxSize: 20, macros: { "\\mbox": "\\text" } };
    katex.render(normalizedTex, formula, options);
  } catch {
    return null;
  }
  patchMathML(formula);
  return formula;
}

function renderMaths(element, text) {
  element.replaceChildren();
  let end = 0;
  for (const match of text.matchAll(OPENING)) {
    const formula = match.index >= end && parseFormula(text, match);
    if (!formula) continue;
    element.append(text.slice(end, match.index), renderFormula(formula) ?? text.slice(match.index, formula.end));
    end = formula.end;
  }
  element.append(text.slice(end));
  overflowObserver.observe(element);
}

// A gold answer is usually TeX with no dollar signs around it.
function wrapInDelimiters(answer) {
  return /[\\^_]/.test(answer) && !/\$|\\[([]/.test(answer.replaceAll("\\$", "")) ? `\\(${answer}\\)` : answer;
}

// Phones hide scroll bars, so an overflowing element gets a visible hint.
const overflowObserver = new ResizeObserver((entries) => {
  requestAnimationFrame(() => {
    for (const { target } of entries) target.classList.toggle("is-cut", target.scrollWidth > target.clientWidth + 4);
  });
});
for (const element of document.querySelectorAll(".table, .figure")) overflowObserver.observe(element);

// The formulas in a notebook's Markdown.
for (const element of document.querySelectorAll(".prose .math")) {
  element.replaceChildren(renderFormula({ tex: element.textContent, display: element.matches(".block") }) ?? element.textContent);
}
