"""Block sizes. Nothing is tuned at run time, and no length is a constant of any kernel."""

from typing import NamedTuple


class Tile(NamedTuple):
    """What a program holds at once. Rows, depth and columns are sizes along an axis each."""

    threads: int
    rows: int
    depth: int
    columns: int
    stages: int = 1  # of a product's loop: above 1, its loads run ahead through shared memory


# The keys are split until a launch has about this many programs for each multiprocessor.
PROGRAMS_PER_MULTIPROCESSOR = 2
# They are also split so that no running sum takes more tiles than this, and loses digits. The
# splits for that are bounded, which keeps the scratch linear in n.
LONGEST_RUN, MOST_SPLITS_FOR_THAT = 512, 32

# Without weights, many queries go in bands of at most this many scores, which fit in L2.
BAND_SCORES = 1 << 22

# Above this many queries the exponentials are factored out.
MOST_BEAMS = 16
# Queries, keys and units of H. The pairs are for rows of up to NARROW units, and for wider ones.
NARROW = 256
STEP = (Tile(64, 1, 8, 256), Tile(128, 1, 4, 1024))
BEAMS = (Tile(64, 4, 4, 128), Tile(128, 4, 2, 512))
# factored.py is written for these threads, queries and keys.
MANY = Tile(256, 32, 32, 32)
# Queries, keys and units of Dv: for one query, for beams and for many.
SUMS = (Tile(128, 1, 32, 128), Tile(128, 16, 32, 64), Tile(128, 32, 32, 64))
# One query, keys and units, where the keys have a low-rank term: forward and backward.
LOW_RANK = Tile(128, 1, 32, 64)
# Queries or keys, chunks of H, and units in a chunk.
FACTOR = Tile(256, 32, 4, 32)

# The rest are pairs: for few rows and for many.
# Queries, splits, and units of Dv or keys.
MERGE = (Tile(128, 1, 32, 128), Tile(128, 16, 1, 128))
# Queries, units of Dv, and keys.
WEIGHTS_BACKWARD = (Tile(128, 1, 256, 16), Tile(128, 16, 64, 32))
# Queries, nothing, and keys.
SOFTMAX_BACKWARD = (Tile(128, 1, 1, 512), Tile(128, 8, 1, 128))
# Rows that get a gradient, rows that they meet, and units of H.
ACTIVATION_BACKWARD = (Tile(128, 1, 32, 64), Tile(128, 8, 4, 64))

# ---- The rest of a decoder's step ----

# A product of more rows is cuBLAS's, and a search with more slots or ends is torch's.
MOST_ROWS, MOST_SLOTS = 16, 32
# Rows, inputs and outputs: for one row, for a few, and for a product that is skipped while fresh.
# The first two and the next were timed on an H200: see docs/internals/triton.md.
PRODUCT = (Tile(128, 1, 1024, 4), Tile(128, 8, 128, 8, stages=4), Tile(128, 64, 32, 64))
# Rows, inputs and tokens.
SHORTLIST = Tile(128, MOST_ROWS, 64, 64)
# One row, nothing, and its tokens or words.
RANK, DRAW, COPY = Tile(256, 1, 1, 2048), Tile(256, 1, 1, 1024), Tile(256, 1, 1, 2048)
# Slots, nothing, and the words of a state: for a narrow search and for a wide one.
ADVANCE = (Tile(128, 8, 1, 512), Tile(128, MOST_SLOTS, 1, 64))
# The states that it has arguments for, and the bytes of a sentence's that are worth moving there.
MOST_MOVED, MOST_MOVED_BYTES = 4, 1 << 17
