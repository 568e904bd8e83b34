// Turns clicks, taps and drags on the canvas into wounds, seeds and edits of the inputs.

const DAMAGE_RADIUS_FRACTION = 1 / 12; // Relative to the grid's longer side.
const DRAG_THRESHOLD_PIXELS = 6; // A press that moves less than this is a click.
const STROKE_SPACING_PIXELS = 2;
const DOUBLE_CLICK_MILLISECONDS = 500;
const DOUBLE_CLICK_PIXELS = 24;

// `getLayer` returns the input layer that the pointer edits, or null if it causes damage.
function connectPointers(world, renderer, getLayer) {
  const { height, width, seeds } = world.data;
  const radius = Math.max(1, DAMAGE_RADIUS_FRACTION * Math.max(height, width));
  const presses = new Map(); // Keyed by pointerId.
  let previousClick = null;

  // Returns the function that a stroke, which starts at `firstPosition`, applies to each of its positions.
  function startStroke(firstPosition) {
    const layer = getLayer();
    if (layer === null) return (position) => world.wound(...position, radius);
    const editCell = STROKE_STARTERS[layer.edit](world, layer, world.getCellIndex(...firstPosition));
    return (position) => world.getCellIndex(...position) && editCell(world.getCellIndex(...position));
  }

  // Returns "stroke", "plant" or "none". The second click of a double-click must not undo the first.
  function selectAction(event, position) {
    if (getLayer() !== null) return "stroke";
    const isRepeat =
      previousClick !== null &&
      event.timeStamp - previousClick.time < DOUBLE_CLICK_MILLISECONDS &&
      Math.hypot(event.clientX - previousClick.x, event.clientY - previousClick.y) < DOUBLE_CLICK_PIXELS;
    if (isRepeat) return previousClick.action === "stroke" ? "stroke" : "none";
    return seeds.length > 0 && world.isVacant(...position, radius) ? "plant" : "stroke";
  }

  renderer.canvas.onpointerdown = (event) => {
    const position = renderer.getCellPosition(event);
    if (!position || event.button !== 0) return;
    renderer.canvas.setPointerCapture(event.pointerId);
    const action = selectAction(event, position);
    const stroke = startStroke(position);
    presses.set(event.pointerId, { position, action, stroke, x: event.clientX, y: event.clientY });
    if (action === "stroke") stroke(position);
  };
  renderer.canvas.onpointermove = (event) => {
    const press = presses.get(event.pointerId);
    if (!press) return;
    const { x, y } = press;
    const distance = Math.hypot(event.clientX - x, event.clientY - y);
    if (distance < DRAG_THRESHOLD_PIXELS) return;
    // A fast drag fires few events, so interpolate between their positions.
    const pointCount = Math.ceil(distance / STROKE_SPACING_PIXELS);
    for (let point = 1; point <= pointCount; point++) {
      const clientX = x + (point / pointCount) * (event.clientX - x);
      const clientY = y + (point / pointCount) * (event.clientY - y);
      const position = renderer.getCellPosition({ clientX, clientY });
      if (position) press.stroke(position);
    }
    Object.assign(press, { action: "stroke", x: event.clientX, y: event.clientY });
  };
  renderer.canvas.onpointerup = (event) => {
    const press = presses.get(event.pointerId);
    if (!press) return;
    if (press.action === "plant") world.plant(...press.position);
    previousClick = { ...press, time: event.timeStamp };
    presses.delete(event.pointerId);
  };
  renderer.canvas.onpointercancel = (event) => presses.delete(event.pointerId);
}
