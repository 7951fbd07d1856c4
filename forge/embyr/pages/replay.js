// The clock and the controls.

const FOLLOWING_SCALE = 22; // Pixels a tile, at least.
const CLICK_PIXELS = 5; // A pointer that moves further is dragging.
const ZOOM_STEP = 1.4;

const embedded = (id) => JSON.parse(byId(id).textContent);
const recording = await Recording.load(embedded("facts"), embedded("arrays"));
const [canvas, end] = [byId("world"), recording.ticks - 1];
const stage = new Stage(canvas, recording);
const layers = new Layers(recording);
const sidebar = new Sidebar(recording);
const view = { time: 0, playing: false, selected: -1, following: false, overlay: "" };
let requested = false;
let drawnAt = null;

/** Change the view, and draw it in the browser's next frame. A paused page does no work. */
function update(changes) {
  Object.assign(view, changes);
  if (!requested) requestAnimationFrame(draw);
  requested = true;
}

function draw(now) {
  requested = false;
  if (view.playing) {
    const seconds = Math.min((now - (drawnAt ?? now)) / 1000, 0.25); // A hidden tab does not leap.
    view.time = Math.min(view.time + seconds * byId("speed").value, end);
    update({ playing: view.time < end });
  }
  drawnAt = view.playing ? now : null;
  const frame = Math.floor(view.time);
  const member = view.selected < 0 ? -1 : recording.lives.member[view.selected];
  if (view.following) stage.centre = recording.place(view.selected, view.time);
  const shading = layers.paint(frame, view.overlay, member);
  stage.draw(layers.canvas, view.time, view.selected);
  sidebar.show(frame, view.selected, view.overlay, shading);
  const tick = recording.firstTick + frame;
  if (byId("scrubber").valueAsNumber !== tick) byId("scrubber").value = tick;
  say(byId("tick"), `tick ${tick}`);
  say(byId("play"), view.playing ? "Pause" : "Play");
}

function togglePlay() {
  const time = !view.playing && view.time >= end ? 0 : Math.floor(view.time);
  update({ playing: !view.playing, time });
}

function step(frames) {
  update({ playing: false, time: Math.min(Math.max(Math.floor(view.time) + frames, 0), end) });
}

function select(life) {
  if (life >= 0) stage.zoom(Math.max(FOLLOWING_SCALE / stage.scale, 1));
  update({ selected: life, following: life >= 0 });
}

function selectOldest() {
  const frame = Math.floor(view.time);
  const older = (a, b) => recording.age(b, frame) - recording.age(a, frame);
  select([...recording.aliveIn[frame]].sort(older)[0] ?? -1);
}

function zoom(factor, pixel) {
  stage.zoom(factor, pixel);
  update();
}

function fit() {
  stage.fit();
  update({ following: false });
}

byId("play").onclick = togglePlay;
byId("scrubber").oninput = (event) => update({ time: event.target.value - recording.firstTick });
byId("overlays").onchange = (event) => update({ overlay: event.target.value });
byId("oldest").onclick = selectOldest;
byId("release").onclick = () => select(-1);
byId("zoom-in").onclick = () => zoom(ZOOM_STEP);
byId("zoom-out").onclick = () => zoom(1 / ZOOM_STEP);
byId("fit").onclick = fit;

const KEYS = {
  " ": togglePlay, ArrowLeft: () => step(-1), ArrowRight: () => step(1), Escape: () => select(-1),
  "+": () => zoom(ZOOM_STEP), "=": () => zoom(ZOOM_STEP), "-": () => zoom(1 / ZOOM_STEP), 0: fit,
};
document.onkeydown = (event) => {
  // A control that was reached by the keyboard keeps the keys that work it.
  const kept = event.key === " " ? "select, .tabbed button" : "select, .tabbed [type=radio]";
  const taken = /^( |Arrow)/.test(event.key) && event.target.matches(kept);
  if (event.key === "Tab") document.body.classList.add("tabbed");
  if (!KEYS[event.key] || taken || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  KEYS[event.key]();
};
document.onpointerdown = () => document.body.classList.remove("tabbed");

const pointers = new Map();
const pixelOf = (event) => [event.offsetX, event.offsetY];
const apart = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
let dragged = false;

canvas.onpointerdown = (event) => {
  if (event.button) return;
  canvas.setPointerCapture(event.pointerId);
  pointers.set(event.pointerId, pixelOf(event));
  dragged = pointers.size > 1;
};
canvas.onpointermove = (event) => {
  const [before, now] = [pointers.get(event.pointerId), pixelOf(event)];
  canvas.classList.toggle("over-agent", !before && stage.agentAt(now, view.time) >= 0);
  if (!before || !(dragged ||= apart(before, now) > CLICK_PIXELS)) return;
  const other = [...pointers.values()].find((pixel) => pixel !== before);
  pointers.set(event.pointerId, now);
  if (other) return zoom(apart(now, other) / apart(before, other) || 1, other);
  stage.pan(now[0] - before[0], now[1] - before[1]);
  update({ following: false });
};
canvas.onpointerup = (event) => {
  if (pointers.delete(event.pointerId) && !dragged) select(stage.agentAt(pixelOf(event), view.time));
};
canvas.onpointercancel = (event) => pointers.delete(event.pointerId);
canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  const pixels = event.deltaY * (event.deltaMode ? 30 : 1); // Some browsers count in lines.
  zoom(Math.exp(-pixels / 400), pixelOf(event));
}, { passive: false });

new ResizeObserver(() => {
  stage.resize();
  update();
}).observe(canvas);
byId("loading").hidden = true;
