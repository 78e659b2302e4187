// The image viewer and the label review. Names reach the page only as text nodes and values.

const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("review-data").textContent);
const escapedCells = new Map(data.escapedCells);
const appliedCorrections = new Map(data.appliedCorrections.map((cells) => [cells[0], cells]));
const viewer = getElement("viewer");

// Each mark is {label, row} by sample id. `row` is its line of corrections.csv, so that a mark
// stays complete in a later report on the same data that does not show its image.
let marks = new Map();
let hasStorage = true;
let view = { title: "", cards: [], position: 0, sampleCount: 0 };

function loadMarks() {
  try {
    if (hasStorage) marks = new Map(JSON.parse(localStorage.getItem(data.storageKey)));
  } catch {
    hasStorage = false; // The browser blocks storage, as in a sandboxed frame.
  }
}

function saveMarks() {
  try {
    localStorage.setItem(data.storageKey, JSON.stringify([...marks]));
  } catch {
    hasStorage = false;
  }
}

function formatRow(cells) {
  const quoteCell = (cell) => `"${(escapedCells.get(cell) ?? cell).replaceAll('"', '""')}"`;
  return cells.map(quoteCell).join(",");
}

// Marks the current card with `label`, and advances. `undefined` removes the mark.
function markCurrentCard(label) {
  const card = view.cards[view.position];
  if (!card.isReviewable) return;
  loadMarks(); // Another tab may have added marks.
  const datasetLabel = appliedCorrections.get(card.id.normalize())?.[1] ?? card.label;
  if (label === undefined) marks.delete(card.id);
  else marks.set(card.id, { label, row: formatRow([card.id, datasetLabel, label]) });
  saveMarks();
  renderMarks();
  moveViewer(label === undefined ? 0 : 1);
}

// The file repeats the applied corrections, so that one file holds every round of review.
function downloadCorrections() {
  const rows = new Map([...appliedCorrections].map(([id, cells]) => [id, formatRow(cells)]));
  for (const [id, mark] of marks) rows.set(id, mark.row);
  const text = ["id,label,corrected_label", ...rows.values(), ""].join("\n");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  link.download = "corrections.csv";
  link.click();
}

const formatLabel = (label) => label || "(none)";

function renderImage(container, card) {
  const image = Object.assign(new Image(), { alt: "" });
  if (card.image) image.src = card.image;
  container.replaceChildren(...(card.image ? [image] : []));
}

function renderMark(element, card) {
  const mark = card.isReviewable ? marks.get(card.id) : undefined;
  const isKept = mark?.label === card.label;
  element.dataset.state = !mark ? "" : isKept ? "kept" : "changed";
  element.textContent = !mark ? "" : isKept ? "Label kept" : `Changed to ${formatLabel(mark.label)}`;
}

function renderMarks() {
  for (const button of document.querySelectorAll(".card")) {
    renderMark(button.querySelector(".mark"), data.cards[button.dataset.card]);
  }
  const warning = hasStorage ? "" : " This browser cannot store marks: download them before a reload.";
  getElement("progress").textContent = `Reviewed: ${marks.size}.${warning}`;
  getElement("download").disabled = marks.size === 0;
}

function moveViewer(step) {
  const count = view.cards.length;
  view.position = Math.min(Math.max(view.position + step, 0), count - 1);
  const card = view.cards[view.position];
  const confidence = card.confidence === null ? "" : `(confidence ${card.confidence.toFixed(3)})`;
  const remainder = view.sampleCount > count ? ` shown, ${view.sampleCount} in this cell` : "";
  renderImage(getElement("viewer-image"), card);
  renderMark(getElement("viewer-mark"), card);
  getElement("viewer-title").textContent = view.title;
  getElement("viewer-id").textContent = card.id;
  getElement("viewer-label").textContent = formatLabel(card.label);
  getElement("viewer-prediction").textContent = formatLabel(card.predictedLabel);
  getElement("viewer-confidence").textContent = confidence;
  getElement("viewer-position").textContent = `${view.position + 1} of ${count}${remainder}`;
  getElement("review-controls").hidden = !card.isReviewable;
  getElement("test-note").hidden = card.isReviewable;
  getElement("other-form").reset();
  validateOtherLabel();
}

function openViewer(title, cardIndices, position, sampleCount = 0) {
  view = { title, cards: cardIndices.map((index) => data.cards[index]), position, sampleCount };
  moveViewer(0);
  viewer.showModal();
  viewer.focus();
}

function validateOtherLabel() {
  const input = getElement("other-label");
  const isValid = data.classNames?.includes(input.value) ?? true;
  input.setCustomValidity(isValid ? "" : "Choose one of the classes.");
}

const actions = {
  accept: () => markCurrentCard(view.cards[view.position].predictedLabel),
  reject: () => markCurrentCard(view.cards[view.position].label),
  undo: () => markCurrentCard(undefined),
  previous: () => moveViewer(-1),
  next: () => moveViewer(1),
  close: () => viewer.close(),
  download: downloadCorrections,
};
const actionsByKey = new Map([
  ["a", actions.accept],
  ["r", actions.reject],
  ["u", actions.undo],
  ["arrowleft", actions.previous],
  ["arrowright", actions.next],
]);

for (const [id, action] of Object.entries(actions)) getElement(id).addEventListener("click", action);

viewer.addEventListener("keydown", (event) => {
  const action = actionsByKey.get(event.key?.toLowerCase());
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  if (!action || hasModifier || event.target.matches("input")) return;
  event.preventDefault();
  // A held key must not mark images that nobody has seen.
  if (!event.repeat || event.key.startsWith("Arrow")) action();
});

getElement("other-label").addEventListener("input", validateOtherLabel);
getElement("other-form").addEventListener("submit", (event) => {
  event.preventDefault();
  markCurrentCard(getElement("other-label").value);
  viewer.focus();
});
getElement("class-names").append(...(data.classNames ?? []).map((name) => new Option(name, name)));

for (const list of document.querySelectorAll(".cards")) {
  const buttons = [...list.children];
  const cardIndices = buttons.map((button) => button.dataset.card);
  buttons.forEach((button, position) => {
    renderImage(button.querySelector(".thumbnail"), data.cards[button.dataset.card]);
    button.addEventListener("click", () => openViewer(list.dataset.title, cardIndices, position));
  });
}

for (const button of document.querySelectorAll(".cell")) {
  const { title, cards, count } = button.dataset;
  button.addEventListener("click", () => openViewer(title, cards.split(","), 0, Number(count)));
}

window.addEventListener("storage", () => {
  loadMarks();
  renderMarks();
});
loadMarks();
renderMarks();
