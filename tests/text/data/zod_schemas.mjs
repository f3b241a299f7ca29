// Writes zod_schemas.json. In an empty folder, with a copy of this file:
//     npm install zod@4 zod-to-json-schema@3 && node zod_schemas.mjs > zod_schemas.json
import { z } from "zod";
import { z as z3 } from "zod/v3";
import { zodToJsonSchema } from "zod-to-json-schema";

const colour = z.enum(["red", "green", "blue"]);
const tree = z.object({
  name: z.string(),
  get children() {
    return z.array(tree);
  },
});

const types = {
  text: z.string().min(1).max(40).describe("A title."),
  affixes: z.string().startsWith("id-").endsWith("/").includes("_"),
  lowercase: z.string().lowercase(),
  regex: z.string().regex(/^[A-Z]{2}\/\d{3}$/),
  template: z.templateLiteral([z.int(), z.enum(["px", "em"])]),
  email: z.email(),
  url: z.url(),
  hostname: z.hostname(),
  uuid: z.uuid(),
  uuid4: z.uuidv4(),
  cuid2: z.cuid2(),
  ulid: z.ulid(),
  nanoid: z.nanoid(),
  base64: z.base64(),
  base64url: z.base64url(),
  hex: z.hex(),
  sha256: z.hash("sha256"),
  jwt: z.jwt(),
  emoji: z.emoji(),
  phone: z.e164(),
  ipv4: z.ipv4(),
  ipv6: z.ipv6(),
  cidr: z.cidrv4(),
  date: z.iso.date(),
  time: z.iso.time(),
  datetime: z.iso.datetime(),
  offset_datetime: z.iso.datetime({ offset: true }),
  local_datetime: z.iso.datetime({ local: true }),
  duration: z.iso.duration(),
  integer: z.int(),
  positive: z.number().positive(),
  float32: z.float32(),
  price: z.number().min(0).max(100).multipleOf(0.25),
  nullable: z.boolean().nullable(),
  literals: z.literal([1, "two", true]),
  defaulted: colour.default("red"),
  unknown: z.unknown(),
  list: z.array(z.string()).nonempty().max(3),
  tuple: z.tuple([z.string(), z.int()]),
  tuple_with_rest: z.tuple([z.string()], z.boolean()),
  record: z.record(z.string(), z.number()),
  enum_record: z.record(colour, z.int()),
  partial_record: z.partialRecord(colour, z.int()),
  pattern_record: z.record(z.string().regex(/^[a-z]+$/), z.boolean()),
  short_key_record: z.record(z.string().min(1).max(4), z.boolean()),
  uuid_record: z.record(z.uuid(), z.boolean()),
  loose: z.looseObject({ id: z.int() }),
  never: z.object({ id: z.int(), legacy: z.never().optional() }),
  union: z.union([z.string(), z.number(), z.array(colour)]),
  tagged: z.discriminatedUnion("kind", [
    z.object({ kind: z.literal("circle"), radius: z.number() }),
    z.object({ kind: z.literal("label"), text: z.string() }),
  ]),
  intersection: z.intersection(z.looseObject({ a: z.int() }), z.looseObject({ b: colour })),
  tree,
  json: z.json(),
};

const point = z3.object({ x: z3.number(), y: z3.number() });
const oldTypes = {
  email: z3.string().email(),
  time: z3.string().time(),
  base64: z3.string().base64(),
  ip: z3.string().ip(),
  bigint: z3.bigint(),
  optional: z3.array(z3.string().optional()),
  tuple: z3.tuple([z3.string(), z3.number()]),
  map: z3.map(z3.string(), z3.number()),
  set: z3.set(z3.number().int()),
  enum_record: z3.record(z3.enum(["a", "b"]), z3.number()),
  reused: z3.object({ from: point, to: point }),
};

const lines = [
  ...Object.entries(types).map(([name, value]) => [name, z.toJSONSchema(z.object({ value }))]),
  ...["tuple", "tuple_with_rest", "tree"].map((name) => [
    `draft7_${name}`,
    z.toJSONSchema(z.object({ value: types[name] }), { target: "draft-7" }),
  ]),
  ...Object.entries(oldTypes).map(([name, value]) => [
    `zod3_${name}`,
    zodToJsonSchema(z3.object({ value })),
  ]),
].map((entry) => entry.map((part) => JSON.stringify(part)).join(": "));
console.log(`{\n${lines.join(",\n")}\n}`);
