// The recorded arrays, and ways to look things up in them. The page knows none of the rules.

const TYPES = {
  uint8: Uint8Array, int8: Int8Array, uint16: Uint16Array, int16: Int16Array,
  int32: Int32Array, float32: Float32Array,
};

async function unpack({ type, data }) {
  const bytes = Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new TYPES[type](await new Response(stream).arrayBuffer());
}

/** For each of `count` frames, the rows of a table that fall in it. */
function rowsByFrame(frames, count) {
  const rows = Array.from({ length: count }, () => []);
  frames.forEach((frame, row) => rows[frame].push(row));
  return rows;
}

class Recording {
  static async load(facts, packed) {
    const tables = {};
    for (const [table, columns] of Object.entries(packed)) {
      tables[table] = {};
      for (const [name, column] of Object.entries(columns)) {
        tables[table][name] = await unpack(column);
      }
    }
    return new Recording(facts, tables);
  }

  constructor(facts, tables) {
    Object.assign(this, facts, tables);
    this.attacksIn = rowsByFrame(this.attacks.frame, this.ticks);
    this.changesIn = rowsByFrame(this.changes.frame, this.ticks);
    this.endingIn = rowsByFrame(Array.from(this.lives.first, (_, life) => this.last(life)), this.ticks);
    this.aliveIn = rowsByFrame([], this.ticks);
    this.starts = [];
    let row = 0;
    this.lives.first.forEach((first, life) => {
      this.starts.push(row);
      row += this.lives.frames[life];
      for (let frame = first; frame <= this.last(life); frame++) this.aliveIn[frame].push(life);
    });
  }

  last(life) {
    return this.lives.first[life] + this.lives.frames[life] - 1;
  }

  isAlive(life, frame) {
    return frame >= this.lives.first[life] && frame <= this.last(life);
  }

  /** The row of `states` for a life in a frame. */
  row(life, frame) {
    return this.starts[life] + frame - this.lives.first[life];
  }

  age(life, frame) {
    return this.lives.age[life] + frame - this.lives.first[life];
  }

  /** [x, y] of the middle of an agent, in tiles. Between two frames it glides. */
  place(life, time) {
    const frame = Math.floor(time);
    const [from, to] = [this.#tile(life, frame), this.#tile(life, frame + 1)];
    return from.map((start, axis) => start + (to[axis] - start) * (time - frame) + 0.5);
  }

  #tile(life, frame) {
    if (frame > this.last(life)) return [this.lives.column[life], this.lives.row[life]];
    const row = this.row(life, Math.max(frame, this.lives.first[life]));
    return [this.states.column[row], this.states.row[row]];
  }
}
