
// The review page's editor. It shows one file at a time, and saves what corrections.py reads.
const { format, subjects, files } = JSON.parse(document.getElementById("review").textContent);
const ui = Object.fromEntries(all("#editor [id]").map((each) => [each.id, each]));
const NOUNS = new Map([["bodies", "body"], ["faces", "face"], ["plates", "plate"], ["vehicles", "vehicle"]]);
const STATES = { keep: "kept visible", remove: "removed" };
const SOURCES = { weak: "too weak to hide", second: "seen in the output" };
const MAX_ZOOM = 16;
const MIN_DRAG = 4; // screen pixels, under which a drag is a click
const MISS_MARGIN = 0.2; // of a likely miss's size, on each side of the box that hides it
const DRAWN_SECONDS = 1; // before and after the frame in which a box is drawn

// A file's `corrections` are replaced and never changed in place, so a list stands for one state.
for (const each of files) {
  each.applied = each.lastSaved = each.corrections;
  each.everDrawn = new Set(each.corrections.filter(isDrawn));
  each.size ??= [1, 1];
}
const [undone, done] = [[], []];
let file, media, selected, draft, frameTime;
let [zoom, time] = [1, 0]; // Times are the input's, in seconds.

function make(name, properties, ...children) {
  const element = Object.assign(document.createElement(name), properties);
  element.append(...children);
  return element;
}

function isDrawn(correction) {
  return correction?.action === "hide";
}

const noun = (subject) => NOUNS.get(subject) ?? subject;
const round = (value, digits) => Number(value.toFixed(digits));
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const area = ([left, top, right, bottom]) => Math.max(right - left, 0) * Math.max(bottom - top, 0);
const common = (a, b) => a.map((edge, side) => (side < 2 ? Math.max : Math.min)(edge, b[side]));
const holds = (box, x, y) => box && box[0] <= x && x <= box[2] && box[1] <= y && y <= box[3];
const isOn = (button) => button.ariaPressed === "true";
const say = (text) => (ui.status.textContent = text);
const isUnsaved = () => files.some((each) => each.corrections !== each.lastSaved);
const revealOf = (mark) => file.corrections.find((each) => !isDrawn(each) && each.id === mark.id);
const isMiss = (thing) => file.misses.includes(thing);
const isMark = (thing) => file.marks.includes(thing);
const period = () => file.output?.period ?? 0;

// Things are what can be selected: likely misses, drawn boxes, and detections or tracks ("marks").

const pathOf = (thing) => thing.path ?? [[thing.start ?? 0, thing.end ?? 0, ...thing.box]];
const spanOf = (thing) => [pathOf(thing)[0][0], pathOf(thing).at(-1)[1]];

function boxNow(thing) {
  const isNow = ([start, end]) => start < time + period() / 2 && time - period() / 2 < end;
  return (file.video ? pathOf(thing).find(isNow) : pathOf(thing)[0])?.slice(2);
}

function hides(drawn, miss) {
  const [[start, end, ...cover], [first, last, ...box]] = [pathOf(drawn)[0], miss.path[0]];
  const inPicture = common(box, [0, 0, ...file.size]);
  return area(common(cover, box)) >= 0.8 * area(inPicture) && start <= first && last <= end;
}

function openMisses(of = file) {
  const drawn = of.corrections.filter((each) => isDrawn(each) && !of.applied.includes(each));
  return of.misses.filter((miss) => !drawn.some((each) => hides(each, miss)));
}

const things = () => [...openMisses(), ...file.corrections.filter(isDrawn), ...file.marks];

function describe(thing) {
  const when = file.video ? `, ${spanOf(thing).map((each) => each.toFixed(1)).join(" to ")} s` : "";
  if (isDrawn(thing)) {
    const id = `D${file.corrections.filter(isDrawn).indexOf(thing) + 1}`;
    return { kind: "hide", id, text: `${noun(thing.subject)}${when}` };
  }
  const text = `${noun(thing.subject)} ${thing.score.toFixed(2)}${when}`;
  if (isMiss(thing)) {
    const id = `?${file.misses.indexOf(thing) + 1}`;
    return { kind: "miss", id, text: `${text}, ${SOURCES[thing.source]}` };
  }
  const action = revealOf(thing)?.action;
  return { kind: action ?? "found", id: `${thing.id}`, text: action ? `${text}, ${STATES[action]}` : text };
}

// Showing

function label(of) {
  const [misses, edits] = [openMisses(of).length, of.corrections.length];
  const facts = [of.warnings.length && "check", misses && `${misses}?`, edits && `${edits} corrected`];
  const said = facts.filter(Boolean).join(", ") || (of.hidden ? "" : "nobody");
  return said ? `[${said}] ${of.name}` : of.name;
}

function listFiles() {
  const wanted = ui.filter.value.toLowerCase();
  const options = document.createDocumentFragment();
  files.forEach((each, index) => {
    each.option ??= make("option", { value: index, title: each.name }, label(each));
    if (each.name.toLowerCase().includes(wanted)) options.append(each.option);
  });
  ui.files.replaceChildren(options);
}

function open(next) {
  [file, selected, zoom] = [next, undefined, 1];
  time = (file.shift ?? 0) + (file.output?.offset ?? 0);
  ui.files.value = files.indexOf(file);
  Object.assign(ui.name, { textContent: file.name, href: file.output?.url ?? "#" });
  ui.original.ariaPressed = "false";
  ui.sheet.style.setProperty("--aspect", file.size[0] / file.size[1]);
  ui.list.scrollTop = 0;
  load();
  render();
}

function load() {
  const source = isOn(ui.original) ? file.original : file.output;
  const element = (media = make(file.video ? "video" : "img", { alt: "", muted: true }));
  // The input's time at the player's zero.
  element.origin = (source?.offset ?? 0) + (isOn(ui.original) ? 0 : (file.shift ?? 0));
  element.hasFailed = !source;
  const ifCurrent = (act) => () => element === media && act();
  element.onerror = ifCurrent(() => ((element.hasFailed = true), render()));
  element.onloadedmetadata = ifCurrent(() => {
    if (!isOn(ui.original)) {
      const last = element.origin + element.duration - period();
      Object.assign(ui.time, { min: element.origin, max: last });
    }
    seek(time);
  });
  element.onplay = element.onpause = ifCurrent(() => (ui.play.textContent = element.paused ? "Play" : "Pause"));
  const follow = (_, frame) => {
    if (element !== media) return;
    if (!element.seeking) {
      frameTime = frame.mediaTime + element.origin;
      // At a variable frame rate one frame may last for several steps, which must still add up.
      if (!element.paused || Math.abs(time - frameTime) < 0.9 * period()) time = frameTime;
    }
    renderBoxes();
    element.requestVideoFrameCallback(follow);
  };
  element.requestVideoFrameCallback?.(follow);
  if (source) element.src = source.url;
  ui.play.textContent = "Play";
  ui.media.replaceChildren(element);
}

function seek(to) {
  frameTime = undefined;
  if (media.readyState) {
    time = clamp(to, Number(ui.time.min), Number(ui.time.max));
    media.pause();
    media.currentTime = time - media.origin + period() / 4; // inside the frame, despite rounding
  } else {
    time = to;
  }
  renderBoxes();
}

function boxElement(box, classes, id) {
  const [width, height] = file.size;
  const element = make("div", { className: `box ${classes}` }, id ? make("span", { className: "id" }, id) : "");
  const [left, top, right, bottom] = box.map((edge, side) => (100 * edge) / (side % 2 ? height : width));
  element.style.inset = `${top}% ${100 - right}% ${100 - bottom}% ${left}%`;
  return element;
}

function renderBoxes() {
  const boxes = things().flatMap((thing) => {
    const box = boxNow(thing);
    if (!box || thing === draft?.moved) return [];
    const { kind, id } = describe(thing);
    const { start, end } = (isMark(thing) && revealOf(thing)) || {};
    const isOutOfRange = time + period() / 2 < start || end < time - period() / 2;
    const element = boxElement(box, isOutOfRange ? "found" : kind, id);
    element.classList.toggle("selected", thing === selected);
    element.classList.toggle("pending", isDrawn(thing) && !file.applied.includes(thing));
    return [element];
  });
  if (draft?.box) boxes.push(boxElement(draft.box, "hide selected"));
  ui.boxes.replaceChildren(...boxes);
  ui.time.value = time;
  ui.clock.textContent = ui.time.ariaValueText = `${time.toFixed(2)} s`;
}

function closeUp(miss) {
  const [left, top, right, bottom] = miss.path[0].slice(2);
  const element = make("span", { className: "close-up" });
  const [side, [width, height]] = [84, file.size];
  const scale = side / (1.6 * Math.max(right - left, bottom - top));
  const [x, y] = [left + right, top + bottom].map((twice) => (side - twice * scale) / 2);
  element.style.backgroundImage = `url("${file.output.url}")`;
  element.style.backgroundSize = `${width * scale}px ${height * scale}px`;
  element.style.backgroundPosition = `${x}px ${y}px`;
  return element;
}

function renderList() {
  const row = (thing) => {
    const { kind, id, text } = describe(thing);
    const picture = isMiss(thing) && !file.video && file.output ? closeUp(thing) : "";
    const properties = { className: kind, ariaPressed: thing === selected, onclick: () => goTo(thing) };
    return make("button", properties, picture, make("span", {}, make("span", { className: "id" }, id), ` ${text}`));
  };
  const groups = {
    "Likely misses": openMisses(),
    "Drawn boxes": file.corrections.filter(isDrawn),
    [file.video ? "Tracks" : "Detections"]: file.marks,
  };
  const rows = Object.entries(groups).flatMap(([title, members]) =>
    members.length ? [make("h3", {}, `${title} (${members.length})`), ...members.map(row)] : []);
  const hadFocus = ui.list.contains(document.activeElement);
  ui.list.replaceChildren(...rows);
  const current = ui.list.querySelector('[aria-pressed="true"]');
  if (current) {
    const [row, list] = [current, ui.list].map((each) => each.getBoundingClientRect());
    ui.list.scrollTop += Math.min(row.top - list.top, 0) + Math.max(row.bottom - list.bottom, 0);
  }
  if (hadFocus) (current ?? ui.stage).focus({ preventScroll: true });
}

function render() {
  const isEdited = file.corrections !== file.applied;
  const warnings = [
    media.hasFailed && "This file cannot be shown. Open the page in its output folder, or repeat the command.",
    isOn(ui.original) && "This is the original, which is not published.",
    file.state,
    ...(isEdited ? [] : file.warnings),
    !file.hidden && !file.corrections.length && "Nobody was found, so anyone here is fully visible.",
  ];
  ui.warnings.replaceChildren(...warnings.filter(Boolean).map((text) => make("p", { className: "error" }, text)));
  ui.checked.hidden = isEdited || !file.warnings.length;
  ui.original.hidden = !file.original;
  ui.player.hidden = !file.video;
  ui.sheet.style.setProperty("--zoom", zoom);

  const timed = isMark(selected) ? revealOf(selected) : isDrawn(selected) && selected;
  ui.range.classList.toggle("idle", !timed);
  if (timed && file.video) [ui.start.value, ui.end.value] = [timed.start, timed.end];
  if (isDrawn(selected)) ui.subject.value = selected.subject;
  const enabled = {
    hide: isMiss(selected) || (isMark(selected) && timed),
    keep: isMark(selected) && timed?.action !== "keep",
    remove: isDrawn(selected) || (isMark(selected) && timed?.action !== "remove"),
    "hide-all": openMisses().length,
    "start-now": timed,
    "end-now": timed,
    undo: done.length,
    redo: undone.length,
    save: isUnsaved() || files.some((each) => each.corrections.length),
  };
  for (const [id, isEnabled] of Object.entries(enabled)) {
    if (!isEnabled && ui[id] === document.activeElement) ui.stage.focus({ preventScroll: true });
    ui[id].disabled = !isEnabled;
  }
  ui.save.classList.toggle("unsaved", isUnsaved());
  file.option.textContent = label(file);
  renderBoxes();
  renderList();
}

function centreOn(x, y) {
  const { stage, sheet } = ui;
  stage.scrollLeft = (x / file.size[0]) * sheet.offsetWidth - stage.clientWidth / 2;
  stage.scrollTop = (y / file.size[1]) * sheet.offsetHeight - stage.clientHeight / 2;
}

function centre(box) {
  if (box) return [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2];
  const view = ui.stage.getBoundingClientRect();
  return pointAt({ clientX: view.x + ui.stage.clientWidth / 2, clientY: view.y + ui.stage.clientHeight / 2 });
}

function pointAt({ clientX, clientY }) {
  const sheet = ui.sheet.getBoundingClientRect();
  const shares = [(clientX - sheet.x) / sheet.width, (clientY - sheet.y) / sheet.height];
  return shares.map((share, axis) => clamp(share, 0, 1) * file.size[axis]);
}

function select(thing) {
  selected = thing;
  render();
  const { id, text } = thing ? describe(thing) : {};
  say(thing ? `Selected ${id}: ${text}.` : "Nothing is selected.");
}

function goTo(thing) {
  if (!boxNow(thing)) seek(spanOf(thing)[0]);
  select(thing);
  centreOn(...centre(boxNow(thing)));
}

function magnify(factor) {
  const point = centre(selected && boxNow(selected));
  zoom = clamp(zoom * factor, 1, MAX_ZOOM);
  render();
  centreOn(...point);
}

// Editing

function edit(corrections, thing, message) {
  done.push({ file, corrections: file.corrections, selected });
  undone.length = 0;
  [file.corrections, selected] = [corrections, thing];
  render();
  say(message);
}

function travel(from, to, message) {
  const state = from.pop();
  if (state.file !== file) open(state.file);
  to.push({ file, corrections: file.corrections, selected });
  [file.corrections, selected] = [state.corrections, state.selected];
  render();
  say(message);
}

function drawnBox(subject, box, [first, last] = [frameTime ?? time, time]) {
  const edges = box.map((edge, side) => round(clamp(edge, 0, file.size[side % 2]), 1));
  const range = { start: round(Math.max(first - DRAWN_SECONDS, 0), 3), end: round(last + DRAWN_SECONDS, 3) };
  return { action: "hide", subject, box: edges, ...(file.video && range) };
}

function draw(box) {
  const drawn = drawnBox(ui.subject.value, box);
  if (file.video) media.pause();
  const when = file.video ? ` from ${drawn.start} to ${drawn.end} s. Set its times under the picture` : "";
  edit([...file.corrections, drawn], drawn, `Drew a box${when}.`);
}

function hideMisses(misses) {
  const boxes = misses.map((miss) => {
    const [left, top, right, bottom] = miss.path[0].slice(2);
    const [x, y] = [right - left, bottom - top].map((side) => side * MISS_MARGIN);
    return drawnBox(miss.subject, [left - x, top - y, right + x, bottom + y], spanOf(miss));
  });
  edit([...file.corrections, ...boxes], boxes.at(-1), `Drew ${boxes.length > 1 ? `${boxes.length} boxes` : "a box"}.`);
}

const withFaces = (mark) => [mark, ...file.marks.filter((each) => each.body === mark.id)];

// Keeps or removes the selected mark, or without an action hides it again.
function reveal(action) {
  const marks = withFaces(selected);
  const others = file.corrections.filter((each) => !marks.some((mark) => each === revealOf(mark)));
  const [start, end] = spanOf(selected);
  const added = { keep: marks, remove: [selected] }[action] ?? [];
  const corrections = added.map(({ subject, id, path }) =>
    ({ action, subject, id, ...(file.video ? { start, end, path } : { box: path[0].slice(2) }) }));
  const names = (action ? added : marks).map((each) => `${noun(each.subject)} ${each.id}`).join(" and ");
  const box = boxNow(selected);
  const over = file.marks.filter((each) => box && boxNow(each) && !added.includes(each) && !revealOf(each)
    && area(common(boxNow(each), box)) > 0.5 * Math.min(area(box), area(boxNow(each))));
  const advice = [
    action === "keep" && over.length && `The covers of ${over.map((each) => each.id).join(", ")} stay on top.`,
    action && file.video && "Play the track through: it may pass to another person.",
  ].filter(Boolean).join(" ");
  edit([...others, ...corrections], selected, `The next command will ${action ? "uncover" : "hide"} ${names}. ${advice}`);
}

function change(changes, message) {
  const targets = isDrawn(selected) ? [selected] : withFaces(selected).map(revealOf);
  const corrections = file.corrections.map((each) => (targets.includes(each) ? { ...each, ...changes } : each));
  edit(corrections, corrections[file.corrections.indexOf(selected)] ?? selected, message);
}

function setTime(side, value) {
  if (!Number.isFinite(value)) return render();
  const range = { start: ui.start.valueAsNumber, end: ui.end.valueAsNumber, [side]: round(value, 3) };
  if (range.start > range.end) range.start = range.end = range[side];
  change(range, `It now lasts from ${range.start} to ${range.end} s.`);
}

function shifted([left, top, right, bottom], x, y) {
  [x, y] = [clamp(x, -left, file.size[0] - right), clamp(y, -top, file.size[1] - bottom)];
  return [left + x, top + y, right + x, bottom + y].map((edge) => round(edge, 1));
}

function resized([left, top, right, bottom], x, y) {
  const far = [clamp(right + x, left + 1, file.size[0]), clamp(bottom + y, top + 1, file.size[1])];
  return [left, top, ...far.map((edge) => round(edge, 1))];
}

function save() {
  const now = new Date().toISOString();
  const entries = files.flatMap((each) => {
    // The folder keeps a drawn box until it is erased. It may have one from an earlier save.
    const drawn = each.corrections.filter(isDrawn);
    const erased = [...each.everDrawn].filter((old) => !drawn.includes(old));
    for (const box of drawn) each.everDrawn.add(box);
    if (each.corrections !== each.lastSaved) Object.assign(each, { saved: now, wasEdited: true });
    each.lastSaved = each.corrections;
    // Saving must not confirm corrections that the command has warned of.
    if (!each.wasEdited && (!each.corrections.length || each.warnings.length)) return [];
    const corrections = [...each.corrections, ...erased.map((old) => ({ ...old, action: "erase" }))];
    const head = JSON.stringify({ name: each.name, input: each.input, saved: each.saved }).slice(0, -1);
    return [`${head},"corrections":[${corrections.map((one) => `\n  ${JSON.stringify(one)}`)}\n]}`];
  });
  const text = `{"format":${format},"files":[\n${entries.join(",\n")}\n]}\n`;
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  make("a", { href, download: "corrections.json" }).click();
  render();
  say("Saved to your downloads. Repeat your command with --corrections and that file, then reload this page.");
}

// Mouse and keyboard

// The smallest thing at a point, or on a further click the next larger.
function selectAt(x, y) {
  const under = things().filter((thing) => holds(boxNow(thing), x, y));
  under.sort((a, b) => area(boxNow(a)) - area(boxNow(b)));
  select(under[(under.indexOf(selected) + 1) % under.length]);
}

ui.sheet.onpointerdown = (event) => {
  if (event.button || media.hasFailed) return;
  const from = pointAt(event);
  draft = { event, from, moved: isDrawn(selected) && holds(boxNow(selected), ...from) ? selected : undefined };
  if (file.video) media.pause();
  ui.sheet.setPointerCapture(event.pointerId);
};

ui.sheet.onpointermove = (event) => {
  if (!draft) return;
  const [[x, y], [fromX, fromY]] = [pointAt(event), draft.from];
  const distance = Math.hypot(event.clientX - draft.event.clientX, event.clientY - draft.event.clientY);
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
      : edit(file.corrections.filter((each) => each !== selected), undefined, "Erased the box."),
  checked: () => edit([...file.corrections], selected, "Saving will confirm this file as it is shown."),
  undo: () => travel(done, undone, "Undone."),
  redo: () => travel(undone, done, "Redone."),
  save,
  in: () => magnify(2),
  out: () => magnify(0.5),
  bare: () => (ui.boxes.hidden = toggle(ui.bare)),
  original: () => (toggle(ui.original), load(), render()),
  play: () => (media.paused ? media.play().catch(() => say("The video did not start.")) : media.pause()),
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
ui.subject.onchange = () => isDrawn(selected) && change({ subject: ui.subject.value }, "Changed the subject.");
for (const side of ["start", "end"]) ui[side].onchange = () => setTime(side, ui[side].valueAsNumber);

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
    const box = (event.shiftKey ? resized : shifted)(selected.box, ...ARROWS[key].map((each) => each * step));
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
say("Files with likely misses come first. Corrections change the outputs once you save and apply them.");
