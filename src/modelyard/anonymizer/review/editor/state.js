// The editor's state: the files that page.py lists, their corrections, and what is selected.
const { format, subjects, files } = JSON.parse(document.getElementById("review").textContent);
const ui = Object.fromEntries(all("#editor [id]").map((each) => [each.id, each]));
const NOUNS = new Map([
  ["bodies", "body"],
  ["faces", "face"],
  ["plates", "plate"],
  ["vehicles", "vehicle"],
]);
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
  const when = file.video
    ? `, ${spanOf(thing)
        .map((each) => each.toFixed(1))
        .join(" to ")} s`
    : "";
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
  return {
    kind: action ?? "found",
    id: `${thing.id}`,
    text: action ? `${text}, ${STATES[action]}` : text,
  };
}
