// Edits of a task's input layers. Each function starts a stroke at a cell, and returns the function that continues it.

function findMarkers(world, { channel }) {
  const cells = Array.from({ length: world.cellCount }, (_, index) => index + 1);
  return cells.filter((cell) => world.getInput(cell, channel) > 0);
}

// Gives every cell of the stroke the opposite of the first cell's value. A marker's cell is skipped.
function startPainting(world, { channel }, firstCell) {
  const value = world.getInput(firstCell, channel) > 0 ? 0 : 1;
  const markerLayers = world.data.inputLayers.filter((layer) => layer.edit === "move");
  return (cell) => {
    if (!markerLayers.some((layer) => world.getInput(cell, layer.channel) > 0)) world.setInput(cell, channel, value);
  };
}

// Moves the marker that is nearest to the first cell. It never lands on a wall or on another marker.
function startMoving(world, layer, firstCell) {
  const { width } = world.data;
  const toPosition = (cell) => [Math.floor((cell - 1) / width), (cell - 1) % width];
  const [row, column] = toPosition(firstCell);
  const getDistance = (cell) => Math.hypot(toPosition(cell)[0] - row, toPosition(cell)[1] - column);
  let [marker] = findMarkers(world, layer).sort((a, b) => getDistance(a) - getDistance(b));
  return (cell) => {
    if (marker === undefined || world.isWall(cell) || world.getInput(cell, layer.channel) > 0) return;
    world.setInput(marker, layer.channel, 0);
    world.setInput(cell, layer.channel, 1);
    marker = cell;
  };
}

const STROKE_STARTERS = { paint: startPainting, move: startMoving };
