// Decodes the output of packing.py.

function decodeBase64(base64) {
  return Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
}

function reviveTypedArray(key, value) {
  if (value?.$float32 !== undefined) return new Float32Array(decodeBase64(value.$float32).buffer);
  if (value?.$deltas === undefined) return value;
  let total = 0;
  return Int32Array.from(value.$deltas, (delta) => (total += delta));
}

async function unpackJson(text) {
  const inflated = new Blob([decodeBase64(text)]).stream().pipeThrough(new DecompressionStream("deflate"));
  return JSON.parse(await new Response(inflated).text(), reviveTypedArray);
}
