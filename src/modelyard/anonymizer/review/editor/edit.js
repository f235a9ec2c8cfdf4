// Changes a file's corrections, with undo, and saves them as corrections.py reads them.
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
  const range = {
    start: round(Math.max(first - DRAWN_SECONDS, 0), 3),
    end: round(last + DRAWN_SECONDS, 3),
  };
  return { action: "hide", subject, box: edges, ...(file.video && range) };
}

function draw(box) {
  const drawn = drawnBox(ui.subject.value, box);
  if (file.video) media.pause();
  const when = file.video
    ? ` from ${drawn.start} to ${drawn.end} s. Set its times under the picture`
    : "";
  edit([...file.corrections, drawn], drawn, `Drew a box${when}.`);
}

function hideMisses(misses) {
  const boxes = misses.map((miss) => {
    const [left, top, right, bottom] = miss.path[0].slice(2);
    const [x, y] = [right - left, bottom - top].map((side) => side * MISS_MARGIN);
    return drawnBox(miss.subject, [left - x, top - y, right + x, bottom + y], spanOf(miss));
  });
  edit(
    [...file.corrections, ...boxes],
    boxes.at(-1),
    `Drew ${boxes.length > 1 ? `${boxes.length} boxes` : "a box"}.`,
  );
}

const withFaces = (mark) => [mark, ...file.marks.filter((each) => each.body === mark.id)];

// Keeps or removes the selected mark, or without an action hides it again.
function reveal(action) {
  const marks = withFaces(selected);
  const others = file.corrections.filter((each) => !marks.some((mark) => each === revealOf(mark)));
  const [start, end] = spanOf(selected);
  const added = { keep: marks, remove: [selected] }[action] ?? [];
  const corrections = added.map(({ subject, id, path }) => ({
    action,
    subject,
    id,
    ...(file.video ? { start, end, path } : { box: path[0].slice(2) }),
  }));
  const named = (things) => things.map((each) => `${noun(each.subject)} ${each.id}`);
  const names = named(action ? added : marks).join(" and ");
  const overlap = ([from, to, ...box], [first, last, ...other]) =>
    from <= last &&
    first <= to &&
    area(common(other, box)) > 0.5 * Math.min(area(box), area(other));
  const over = file.marks.filter(
    (each) =>
      !added.includes(each) &&
      !revealOf(each) &&
      selected.path.some((row) => each.path.some((other) => overlap(row, other))),
  );
  const advice = [
    action === "keep" &&
      over.length &&
      `These covers stay on top${file.video ? " at times" : ""}: ${named(over).join(", ")}.`,
    action && file.video && "Play the track through: it may pass to another person.",
  ]
    .filter(Boolean)
    .join(" ");
  edit(
    [...others, ...corrections],
    selected,
    `The next command will ${action ? "uncover" : "hide"} ${names}. ${advice}`,
  );
}

function change(changes, message) {
  const targets = isDrawn(selected) ? [selected] : withFaces(selected).map(revealOf);
  const corrections = file.corrections.map((each) =>
    targets.includes(each) ? { ...each, ...changes } : each,
  );
  edit(corrections, corrections[file.corrections.indexOf(selected)] ?? selected, message);
}

function setTime(side, value) {
  if (!Number.isFinite(value)) return render();
  const range = {
    start: ui.start.valueAsNumber,
    end: ui.end.valueAsNumber,
    [side]: round(value, 3),
  };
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
    const corrections = [
      ...each.corrections,
      ...erased.map((old) => ({ ...old, action: "erase" })),
    ];
    const head = JSON.stringify({ name: each.name, input: each.input, saved: each.saved }).slice(
      0,
      -1,
    );
    return [`${head},"corrections":[${corrections.map((one) => `\n  ${JSON.stringify(one)}`)}\n]}`];
  });
  const text = `{"format":${format},"files":[\n${entries.join(",\n")}\n]}\n`;
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  make("a", { href, download: "corrections.json" }).click();
  render();
  say(
    "Saved to your downloads. Repeat your command with --corrections and that file, then reload this page.",
  );
}
