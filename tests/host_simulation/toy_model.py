"""A model whose every row says what made it, and which checks every row that it attends to.

It knows no host and nothing of kvferry, so every adapter's simulation can use it:

    request = ToyRequest("r1", tokens, salt=b"tenant", media={5: "cat.png"})
    layers = [LayerRows(0, "window", 128, range(2, 4), tensor.numpy(), block_ids), ...]  # of all ranks
    request.forward(layers, start, end, weights="toy@1")  # raises WrongRow

A row names its position, layer, global head, weights, salt and media, and holds a hash of all tokens up to its own.
A draft layer's row also holds a hash of the next `lookahead` tokens, and is written again until they are all known.

A request that keeps running across a change of weights remembers which weights made each of its positions. It may
attend to the old rows that it held at the change, and to nothing else that is old. Every other request expects the
weights that it runs under, so the old rows are wrong for it. So are the rows that it computes on top of them, which
neither weights would have made alone. A request holds the positions that it has computed, attended to or been given
with `admit`, until `restart`.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MIN_ROW_BYTES = 16
_FIELD_BITS = {"position": 20, "layer": 8, "head": 8, "weights": 14, "context": 14}
_SHIFTS = dict(zip(_FIELD_BITS, np.cumsum([0, *_FIELD_BITS.values()]).tolist(), strict=False))
_GUESSED = np.frombuffer(b"guessed!", np.uint8)
_names = {"weights": {}, "context": {}}  # by tag, for messages only: the hash decides what is right


class WrongRow(AssertionError):
    """A request attended to a row that its own prefix, salt, media and weights would not have made."""


class LayerRows(NamedTuple):
    """How to reach one request's rows of one layer, on one rank.

    | kind | a row is | `tokens` |
    |---|---|---|
    | `full` | one token | 1 |
    | `window` | one token | the window, the attending token included |
    | `chunk` | one token | the size of the chunks that attention stays within |
    | `compressed` | `tokens` tokens, once they are all there | the ratio |
    | `opaque` | one block, rewritten as it fills | the block size |
    | `state` | the request's recurrent state, in block `table[0]` | 1 |

    `layer` differs for each tensor, so K and V in two tensors take two numbers. `heads` are this rank's, numbered as
    in the whole model. `view` shares the cache's memory and is indexed [block, row, head, width]. Its dtype is free,
    but a width is contiguous and has at least MIN_ROW_BYTES. A negative block in `table` is a hole. Where no
    strides give such a view, `view` is a `Scattered`.
    """

    layer: int
    kind: str
    tokens: int
    heads: range
    view: np.ndarray
    table: Sequence[int]
    lookahead: int = 0


class Scattered:
    """Stands for a view whose bytes lie anywhere in their block. `offsets` is indexed [row, head, byte]."""

    itemsize = 1

    def __init__(self, memory, block_starts, offsets):
        self._memory, self._block_starts, self._offsets = memory, block_starts, offsets
        self.shape = len(block_starts), *offsets.shape

    def view(self, dtype):
        return self

    def __getitem__(self, places):
        return self._memory.take(self._addresses(*places))

    def __setitem__(self, places, rows):
        self._memory[self._addresses(*places)] = rows

    def _addresses(self, blocks, rows):
        return self._block_starts[blocks, None, None] + self._offsets[rows]


class ToyRequest:
    """One sequence on one instance. `media` maps a position to the content that decides the KV from there on.

    Draft layers see only the first `known_tokens` of `tokens`, if that is set. At each position in `cuts` the host
    joins this request's draft rows to other tokens, so the rows that look past one are right for any continuation.
    """

    def __init__(self, name, tokens, *, salt=b"", media=None, cuts=()):
        self.name, self.tokens, self.salt, self.media = name, list(tokens), salt, dict(media or {})
        self.known_tokens, self.cuts = None, np.array(cuts, dtype=np.int64)
        self.rows_checked = 0
        self._unsettled = {}  # by draft layer: its first row that was written without all of its lookahead
        self._weights = []  # of each position that it holds, and whether other weights' rows went into it
        self._words = None

    @property
    def weights(self):
        """The weights that made the positions which it holds."""
        return {weights for weights, _ in self._weights}

    def admit(self, tokens, weights):
        """The host has given it the first `tokens` positions, from a cache or a transfer, while it had these weights.

        `forward` does this by itself. Call it where weights may change before the next step, or where that step
        computes the end of an opaque block again.
        """
        if tokens > len(self._weights):
            self._hold(len(self._weights), tokens, (weights, False))

    def restart(self, tokens=0):
        """It has lost the positions from `tokens` on, as when it is preempted."""
        self._hold(tokens, tokens, None)
        self._unsettled.clear()

    def forward(self, layers, start, end, *, weights):
        """Check every row that tokens `start` to `end` attend to, then write theirs. Append to `tokens` to decode."""
        if wrong := self.check(layers, start, weights=weights):
            raise WrongRow("\n".join(wrong))
        self.write(layers, start, end, weights=weights)

    def check(self, layers, start, *, weights):
        """A message for each layer in which token `start` would attend to a wrong row. No row is changed."""
        self.admit(start, weights)
        wrong = []
        for layer in layers if start else ():
            rows, ends = _attended(layer, start, len(self._weights))
            blocks, offsets = _places(layer, rows)
            expected, held = self._rows(layer, ends), layer.view.view(np.uint8)[blocks, offsets]
            self.rows_checked += len(rows)
            if layer.lookahead:
                expected[:, :, 8:16][(held[:, :, 8:16] == _GUESSED).all(axis=2)] = _GUESSED
            if (bad := (held != expected).any(axis=2) | (blocks < 0)[:, None]).any():
                (row, head), bad_rows = np.argwhere(bad)[0], rows[bad.any(axis=1)]
                found = "a hole" if blocks[row] < 0 else _describe(held[row, head], expected[row, head])
                wrong.append(
                    f"{self.name}, at token {start} of {len(self.tokens)}, attends to {len(bad_rows)} wrong rows "
                    f"({bad_rows[0]} to {bad_rows[-1]}) of {layer.kind} layer {layer.layer}. Row {rows[row]}, in block "
                    f"{blocks[row]}, should hold {_describe(expected[row, head])}, but holds {found}."
                )
        return wrong

    def write(self, layers, start, end, *, weights):
        """Write the rows of tokens `start` to `end`, without checking any. Rows that fall in holes are dropped."""
        if not 0 <= start < end <= len(self.tokens):
            raise ValueError(f"{self.name} has {len(self.tokens)} tokens, so it can't compute {start} to {end}")
        self.admit(start, weights)
        self._hold(start, end, (weights, any(held != (weights, False) for held in set(self._weights[:start]))))
        for layer in layers:
            first = min(start, self._unsettled.get(layer.layer, start))
            if layer.lookahead:
                self._unsettled[layer.layer] = max(first, len(self.tokens[: self.known_tokens]) - layer.lookahead)
            rows, ends = _written(layer, first, end)
            blocks, offsets = _places(layer, rows)
            kept = blocks >= 0
            values, ahead = self._rows(layer, ends[kept]), self.cuts - ends[kept, None]
            values[((ahead >= 0) & (ahead < layer.lookahead)).any(axis=1), :, 8:16] = _GUESSED
            layer.view.view(np.uint8)[blocks[kept], offsets[kept]] = values

    def _hold(self, start, end, weights):
        self._weights[start:] = [weights] * (end - start)
        self._words = None

    def _label(self, weights, mixed):
        return f"{weights!r}, on top of other weights' rows in {self.name}," if mixed else repr(weights)

    def _position_words(self):
        """For each position that it holds, the hash of its prefix, and the fields that all layers and heads share."""
        if self._words is None:
            count = len(self._weights)
            positions = np.arange(count, dtype=np.uint64)
            codes = {held: _code("weights", self._label(*held)) for held in set(self._weights)}
            weights = np.array([codes[held] for held in self._weights], dtype=np.uint64)
            context = np.full(count, _code("context", f"salt {self.salt!r}"), dtype=np.uint64)
            media = sorted(self.media.items())
            for seen, (position, _) in enumerate(media, start=1):
                context[position:] = _code("context", f"salt {self.salt!r} and media {dict(media[:seen])}")
            tokens = np.array(self.tokens[:count], dtype=np.int64).view(np.uint64)
            hashes = np.cumsum(_mix(_mix(positions) + tokens)) + _mix(weights << np.uint64(32) | context)
            fields = _field("position", positions) | _field("weights", weights) | _field("context", context)
            self._words = hashes, fields
        return self._words

    def _rows(self, layer, ends):
        """The bytes, by [row, head, byte], of the rows that end after these many tokens."""
        if (size := layer.view.shape[3] * layer.view.itemsize) < MIN_ROW_BYTES:
            raise ValueError(f"a head of layer {layer.layer} has {size} bytes, and needs {MIN_ROW_BYTES}")
        if layer.view.shape[2] != len(layer.heads):
            raise ValueError(f"the view of layer {layer.layer} has {layer.view.shape[2]} heads, not {layer.heads}")
        hashes, fields = (words[ends - 1, None] for words in self._position_words())
        fields = fields | _field("layer", layer.layer) | _field("head", layer.heads)
        # Every word differs, so that halves of a row which change places are wrong too.
        words = _mix((hashes + fields)[:, :, None] + np.arange(-(-size // 8), dtype=np.uint64))
        words[:, :, 0] = fields
        if layer.lookahead:
            words[:, :, 1] = self._lookahead_words(ends, layer.lookahead)[:, None]
        return words.view(np.uint8)[:, :, :size]

    def _lookahead_words(self, ends, count):
        tokens = np.array([*self.tokens[: self.known_tokens], *[-1] * count], dtype=np.int64).view(np.uint64)
        words = _mix(ends.astype(np.uint64))
        for ahead in range(count):
            words = _mix(words + tokens[ends + ahead])
        return words


def foreign_rows(layer, block, rows):
    """Those of these rows of a block that hold neither zeros nor any row of this layer."""
    held = layer.view.view(np.uint8)[np.full(len(rows), block), rows]
    layers = held[:, :, :8].copy().view(np.uint64)[:, :, 0] & _field("layer", (1 << _FIELD_BITS["layer"]) - 1)
    return rows[(held.any(axis=2) & (layers != _field("layer", layer.layer))).any(axis=1)]


def _attended(layer, start, held):
    """The earlier rows that token `start` reads, and after how many tokens each of them ends."""
    if layer.kind == "state":
        return np.array([0]), np.array([start])
    if layer.kind == "window":
        return _written(layer, max(0, start - layer.tokens + 1), start)
    if layer.kind == "chunk":
        return _written(layer, start - start % layer.tokens, start)
    if layer.kind == "opaque":
        rows = np.arange(-(-start // layer.tokens))
        return rows, np.minimum((rows + 1) * layer.tokens, held)
    return _written(layer, 0, start)


def _written(layer, start, end):
    """The rows that tokens `start` to `end` write, and after how many tokens each of them ends."""
    if layer.kind == "state":
        return np.array([0]), np.array([end])
    size = {"full": 1, "window": 1, "chunk": 1, "compressed": layer.tokens, "opaque": layer.tokens}[layer.kind]
    rows = np.arange(start // size, -(-end // size) if layer.kind == "opaque" else end // size)
    return rows, np.minimum((rows + 1) * size, end)


def _places(layer, rows):
    indexes, offsets = np.divmod(rows, layer.view.shape[1])
    return np.array(layer.table, dtype=np.int64)[indexes], offsets


def _mix(words):
    words = (words + np.uint64(0x9E3779B97F4A7C15)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(29)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(32)


def _code(field, name):
    code = zlib.crc32(name.encode())
    _names[field][code % (1 << _FIELD_BITS[field])] = name
    return code


def _field(name, values):
    return (np.asarray(values, dtype=np.uint64) % np.uint64(1 << _FIELD_BITS[name])) << np.uint64(_SHIFTS[name])


def _fields(row):
    word = int(row[:8].copy().view(np.uint64)[0])
    return {name: (word >> _SHIFTS[name]) % (1 << bits) for name, bits in _FIELD_BITS.items()}


def _describe(row, expected=None):
    fields = _fields(row)
    if not row.any():
        return "zeros"
    if any(fields[field] not in names for field, names in _names.items()):
        return f"bytes that the model never wrote ({row[:8].tobytes().hex()})"
    if expected is not None and fields == _fields(expected):
        return "that of another prefix, or damaged bytes"
    return (
        f"position {fields['position']} of layer {fields['layer']}, head {fields['head']}, "
        f"from weights {_names['weights'][fields['weights']]} with {_names['context'][fields['context']]}"
    )
