// A browser sends a folder's files without their paths, so a chosen folder is packed as a zip archive here.
const WANTED = /\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|heic|avif|csv|tsv|jsonl?|ndjson|parquet|xlsx)$/i;
const MAX_FILES = 65_535;
const MAX_BYTES = 256 * 2 ** 20;
const [picker, button] = ["folder", "choose-folder"].map((id) => document.getElementById(id));
const { file: table, images } = picker.form.elements;
const note = document.getElementById(`${images.id}-help`);

const CRC_TABLE = Array.from({ length: 256 }, (_, crc) => {
  for (let bit = 0; bit < 8; bit++) crc = crc & 1 ? 0xedb88320 ^ (crc >>> 1) : crc >>> 1;
  return crc;
});
const crc32 = (bytes) => ~bytes.reduce((crc, byte) => CRC_TABLE[(crc ^ byte) & 255] ^ (crc >>> 8), -1);
const short = (value) => [value & 255, (value >>> 8) & 255];
const long = (value) => [...short(value), ...short(value >>> 16)];

/** Uncompressed, as images are compressed already. It has no dates, so the same folder gives the same file. */
async function zipped(files, title) {
  const [contents, listing] = [[], []];
  let [offset, listed] = [0, 0];
  for (const file of files) {
    const name = new TextEncoder().encode(file.webkitRelativePath);
    const crc = crc32(new Uint8Array(await file.arrayBuffer()));
    // The version, UTF-8 names, no compression, 1 January 1980, the checksum, both sizes, and two lengths.
    const facts = [...[20, 0x800, 0, 0, 33].flatMap(short), ...[crc, file.size, file.size].flatMap(long), ...[name.length, 0].flatMap(short)];
    contents.push(Uint8Array.from([...long(0x04034b50), ...facts, ...name]), file);
    listing.push(Uint8Array.from([...long(0x02014b50), ...short(20), ...facts, ...new Uint8Array(10), ...long(offset), ...name]));
    offset += contents.at(-2).length + file.size;
    listed += listing.at(-1).length;
  }
  const end = [...long(0x06054b50), ...[0, 0, files.length, files.length].flatMap(short), ...long(listed), ...long(offset), 0, 0];
  return new File([...contents, ...listing, Uint8Array.from(end)], `${title}.zip`, { type: "application/zip" });
}

async function packFolder() {
  const files = [...picker.files].filter((file) => WANTED.test(file.name) && !file.webkitRelativePath.includes("/."));
  files.sort((one, other) => (one.webkitRelativePath < other.webkitRelativePath ? -1 : 1));
  const chosen = new DataTransfer();
  const send = picker.form.querySelector("button.primary");
  try {
    if (!files.length) throw new Error("It has neither images nor a table.");
    if (files.length > MAX_FILES) throw new Error(`It has more than ${MAX_FILES.toLocaleString("en")} files. Zip it, and choose that.`);
    if (files.reduce((size, file) => size + file.size, 0) > MAX_BYTES) throw new Error("It is larger than the limit of 256 MiB.");
    [note.textContent, send.disabled] = ["Reading the folder…", true];
    chosen.items.add(await zipped(files, files[0].webkitRelativePath.split("/")[0]));
    note.textContent = `${files.length.toLocaleString("en")} files are ready to upload.`;
  } catch (error) {
    note.textContent = `The folder cannot be uploaded. ${error.message}`;
  }
  send.disabled = false;
  picker.value = "";
  images.files = chosen.files;
  table.required = !images.files.length;
}

button.addEventListener("click", () => picker.click());
picker.addEventListener("change", packFolder);
images.addEventListener("change", () => (table.required = !images.files.length));
