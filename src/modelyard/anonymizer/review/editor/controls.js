// The mouse, the buttons and their keys. It comes last, and opens the first file.
// The smallest thing at a point, or on a further click the next larger.
function selectAt(x, y) {
  const under = things().filter((thing) => holds(boxNow(thing), x, y));
  under.sort((a, b) => area(boxNow(a)) - area(boxNow(b)));
  select(under[(under.indexOf(selected) + 1) % under.length]);
}

ui.sheet.onpointerdown = (event) => {
  if (event.button || media.hasFailed) return;
  const from = pointAt(event);
  draft = {
    event,
    from,
    moved: isDrawn(selected) && holds(boxNow(selected), ...from) ? selected : undefined,
  };
  if (file.video) media.pause();
  ui.sheet.setPointerCapture(event.pointerId);
};

ui.sheet.onpointermove = (event) => {
  if (!draft) return;
  const [[x, y], [fromX, fromY]] = [pointAt(event), draft.from];
  const distance = Math.hypot(
    event.clientX - draft.event.clientX,
    event.clientY - draft.event.clientY,
  );
  if (!draft.box && distance < MIN_DRAG) return;
  const spanned = [Math.min(x, fromX), Math.min(y, fromY), Math.max(x, fromX), Math.max(y, fromY)];
  draft.box = draft.moved ? shifted(draft.moved.box, x - fromX, y - fromY) : spanned;
  renderBoxes();
};

ui.sheet.onpointerup = () => {
  if (!draft) return;
  const { from, box, moved } = draft;
  draft = undefined;
  if (box && moved) change({ box }, "Moved the box.");
  else if (box && box[2] - box[0] >= 1 && box[3] - box[1] >= 1) draw(box);
  else selectAt(...from);
};

ui.sheet.onpointercancel = () => ((draft = undefined), renderBoxes());

function stepFile(by) {
  const option = ui.files.options[ui.files.selectedIndex + by];
  if (option) open(files[option.value]);
  say(option ? `File ${option.index + 1} of ${ui.files.length}.` : "There is no further file.");
}

function toggle(button) {
  button.ariaPressed = !isOn(button);
  return isOn(button);
}

const actions = {
  previous: () => stepFile(-1),
  next: () => stepFile(1),
  step: (event) => {
    const [choices, by] = [things(), event.shiftKey ? -1 : 1];
    const index = choices.includes(selected) ? choices.indexOf(selected) + by : Math.min(by, 0);
    if (choices.length) goTo(choices.at(index % choices.length));
  },
  draw: () => {
    const [[x, y], reach] = [centre(), Math.max(Math.min(...file.size) / 12 / zoom, 1)];
    draw([x - reach, y - reach, x + reach, y + reach]);
    ui.stage.focus();
  },
  hide: () => (isMiss(selected) ? hideMisses([selected]) : reveal()),
  "hide-all": () => hideMisses(openMisses()),
  keep: () => reveal("keep"),
  remove: () =>
    isMark(selected)
      ? reveal("remove")
      : edit(
          file.corrections.filter((each) => each !== selected),
          undefined,
          "Erased the box.",
        ),
  checked: () =>
    edit([...file.corrections], selected, "Saving will confirm this file as it is shown."),
  undo: () => travel(done, undone, "Undone."),
  redo: () => travel(undone, done, "Redone."),
  save,
  in: () => magnify(2),
  out: () => magnify(0.5),
  bare: () => (ui.boxes.hidden = toggle(ui.bare)),
  original: () => (toggle(ui.original), load(), render()),
  play: () =>
    media.paused ? media.play().catch(() => say("The video did not start.")) : media.pause(),
  back: () => seek(time - period()),
  forward: () => seek(time + period()),
  "start-now": () => setTime("start", frameTime ?? time),
  "end-now": () => setTime("end", time),
};
for (const [id, action] of Object.entries(actions)) {
  ui[id].onclick = action;
  if (ui[id].dataset.key) ui[id].ariaKeyShortcuts = ui[id].dataset.key;
}
ui.files.onchange = () => open(files[ui.files.value]);
ui.filter.oninput = listFiles;
ui.time.oninput = () => seek(ui.time.valueAsNumber);
ui.subject.onchange = () =>
  isDrawn(selected) && change({ subject: ui.subject.value }, "Changed the subject.");
for (const side of ["start", "end"])
  ui[side].onchange = () => setTime(side, ui[side].valueAsNumber);

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const ALIASES = { " ": "Space", Backspace: "Delete", "=": "+" };

document.onkeydown = (event) => {
  const { key, target } = event;
  const isCommand = event.ctrlKey || event.metaKey;
  // Leaving a field enters what was typed in it.
  if (key === "Escape" || (isCommand && key === "s")) ui.stage.focus();
  else if (target.matches('input:not([type="range"])')) return;
  if (key === "Escape") return select((draft = undefined));
  if (key === " " && target.matches(".tools button, #checked, select")) return;
  if (key in ARROWS && isDrawn(selected) && !target.matches("select, input")) {
    const step = event.altKey ? 1 : Math.max(1, Math.round(Math.max(...file.size) / 80 / zoom));
    const box = (event.shiftKey ? resized : shifted)(
      selected.box,
      ...ARROWS[key].map((each) => each * step),
    );
    event.preventDefault();
    return change({ box }, `The box is at ${box.map(Math.round).join(", ")}.`);
  }
  let name = ALIASES[key] ?? (key.length === 1 ? key.toUpperCase() : key);
  if (event.altKey || (isCommand && !"ZYS".includes(name))) return;
  if (name === "Z" && event.shiftKey) name = "Y";
  const button = all("#editor [data-key]").find((each) => each.dataset.key === name);
  if (!button?.offsetParent) return;
  event.preventDefault();
  if (!button.disabled) button.onclick(event);
};

window.onbeforeunload = (event) => void (isUnsaved() && event.preventDefault());

ui.subject.append(...subjects.map((each) => make("option", { value: each }, noun(each))));
listFiles();
open(files[0]);
say(
  "Files with likely misses come first. Corrections change the outputs once you save and apply them.",
);
