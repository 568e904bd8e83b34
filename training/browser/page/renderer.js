// Renders a world at one pixel per cell: the visible channels, and optionally a tile for each hidden channel.

class Renderer {
  // `labelLayer` is an element that covers the canvas. Their parent is sized by its --aspect-ratio property.
  constructor(canvas, labelLayer, world) {
    this.canvas = canvas;
    this.labelLayer = labelLayer;
    this.world = world;
    this.setHiddenChannelsVisible(false);
  }

  setHiddenChannelsVisible(isVisible) {
    const { height, width, channels, visibleChannels } = this.world.data;
    this.tileCount = isVisible ? 1 + channels - visibleChannels : 1;
    this.tilesPerRow = Math.ceil(Math.sqrt(this.tileCount));
    // Tiles are separated by a one-pixel gap.
    this.canvas.width = this.tilesPerRow * (width + 1) - 1;
    this.canvas.height = Math.ceil(this.tileCount / this.tilesPerRow) * (height + 1) - 1;
    this.canvas.parentElement.style.setProperty("--aspect-ratio", this.canvas.width / this.canvas.height);
    this.image = new ImageData(this.canvas.width, this.canvas.height);
    this.image.data.fill(225);
    this.labelTiles();
    this.world.needsRender = true;
  }

  // Labels each tile with the indices of the state channels that it shows.
  labelTiles() {
    const { visibleChannels } = this.world.data;
    const labels = Array.from({ length: this.tileCount > 1 ? this.tileCount : 0 }, (_, tileIndex) => {
      const label = document.createElement("span");
      label.textContent = tileIndex ? visibleChannels + tileIndex - 1 : visibleChannels > 1 ? `0–${visibleChannels - 1}` : 0;
      return label;
    });
    this.labelLayer.style.setProperty("--tiles-per-row", this.tilesPerRow);
    this.labelLayer.replaceChildren(...labels);
  }

  // Returns [row, column] of the cell under a pointer event in any tile, or null outside the canvas.
  getCellPosition(event) {
    const bounds = this.canvas.getBoundingClientRect();
    const y = Math.floor(((event.clientY - bounds.top) / bounds.height) * this.canvas.height);
    const x = Math.floor(((event.clientX - bounds.left) / bounds.width) * this.canvas.width);
    const isOutside = y < 0 || x < 0 || y >= this.canvas.height || x >= this.canvas.width;
    return isOutside ? null : [y % (this.world.data.height + 1), x % (this.world.data.width + 1)];
  }

  render() {
    if (!this.world.needsRender) return;
    this.world.needsRender = false;
    const { height, width } = this.world.data;
    const pixels = this.image.data;
    for (let tileIndex = 0; tileIndex < this.tileCount; tileIndex++) {
      const top = Math.floor(tileIndex / this.tilesPerRow) * (height + 1);
      const left = (tileIndex % this.tilesPerRow) * (width + 1);
      for (let row = 0; row < height; row++) {
        for (let column = 0; column < width; column++) {
          const [red, green, blue] = this.getColor(tileIndex, row * width + column + 1);
          const offset = 4 * ((top + row) * this.canvas.width + left + column);
          pixels[offset] = red; pixels[offset + 1] = green; pixels[offset + 2] = blue; pixels[offset + 3] = 255;
        }
      }
    }
    this.canvas.getContext("2d").putImageData(this.image, 0, 0);
  }

  // Returns the RGB color of `cell` in the tile `tileIndex`.
  getColor(tileIndex, cell) {
    const { world } = this;
    const { visibleChannels, inputLayers, wallColor } = world.data;
    const state = world.getState(cell);
    if (tileIndex > 0) return world.isWall(cell) ? wallColor : this.getSignedColor(state[visibleChannels + tileIndex - 1]);
    const layer = inputLayers.findLast(({ channel, color }) => color && world.getInput(cell, channel) > 0);
    if (layer) return layer.color;
    return world.isWall(cell) ? wallColor : this.getVisibleColor(state.subarray(0, visibleChannels));
  }

  getSignedColor(value) {
    const { limit, colors } = this.world.data.colorMap;
    return colors[Math.round(((clip(value, limit) / limit + 1) / 2) * (colors.length - 1))];
  }

  getVisibleColor(values) {
    const { colorMode, alphaChannel, labelColors } = this.world.data;
    if (colorMode === "signed") return this.getSignedColor(values[0]);
    if (colorMode === "labels") return labelColors[values.some(Boolean) ? 1 + values.indexOf(Math.max(...values)) : 0];
    const transparency = colorMode === "rgb" ? 0 : 1 - Math.max(0, Math.min(1, values[alphaChannel]));
    return [0, 1, 2].map((channel) => 255 * (values[channel] + transparency));
  }
}
