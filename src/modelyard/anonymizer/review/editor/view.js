// Shows one file at a time, with its boxes.
function label(of) {
  const [misses, edits] = [openMisses(of).length, of.corrections.length];
  const facts = [
    of.warnings.length && "check",
    misses && `${misses}?`,
    edits && `${edits} corrected`,
  ];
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
  time = file.start ?? file.output?.start ?? 0;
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
  // The input's time at the first frame, and at the player's zero. An output may be only a part.
  const first = isOn(ui.original) ? source.start : (file.start ?? source?.start);
  element.origin = first - source?.lead;
  element.hasFailed = !source;
  const ifCurrent = (act) => () => element === media && act();
  element.onerror = ifCurrent(() => ((element.hasFailed = true), render()));
  element.onloadedmetadata = ifCurrent(() => {
    if (!isOn(ui.original)) {
      const last = element.origin + element.duration - period();
      Object.assign(ui.time, { min: first, max: last });
    }
    seek(time);
  });
  element.onplay = element.onpause = ifCurrent(
    () => (ui.play.textContent = element.paused ? "Play" : "Pause"),
  );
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
  const element = make(
    "div",
    { className: `box ${classes}` },
    id ? make("span", { className: "id" }, id) : "",
  );
  const [left, top, right, bottom] = box.map(
    (edge, side) => (100 * edge) / (side % 2 ? height : width),
  );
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
    const properties = {
      className: kind,
      ariaPressed: thing === selected,
      onclick: () => goTo(thing),
    };
    return make(
      "button",
      properties,
      picture,
      make("span", {}, make("span", { className: "id" }, id), ` ${text}`),
    );
  };
  const groups = {
    "Likely misses": openMisses(),
    "Drawn boxes": file.corrections.filter(isDrawn),
    [file.video ? "Tracks" : "Detections"]: file.marks,
  };
  const rows = Object.entries(groups).flatMap(([title, members]) =>
    members.length ? [make("h3", {}, `${title} (${members.length})`), ...members.map(row)] : [],
  );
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
    media.hasFailed &&
      "This file cannot be shown. Open the page in its output folder, or repeat the command.",
    isOn(ui.original) && "This is the original, which is not published.",
    file.state,
    ...(isEdited ? [] : file.warnings),
    !file.hidden &&
      !file.corrections.length &&
      "Nobody was found, so anyone here is fully visible.",
  ];
  ui.warnings.replaceChildren(
    ...warnings.filter(Boolean).map((text) => make("p", { className: "error" }, text)),
  );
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
  return pointAt({
    clientX: view.x + ui.stage.clientWidth / 2,
    clientY: view.y + ui.stage.clientHeight / 2,
  });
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
