"""The thresholds that decide how fast something runs, and never what it computes.

Work is counted in multiply-adds, and never by the clock, so that runs repeat.
"""

# ---- Products and cells outside a Program ----

# Where torch measures faster, it takes over. Its backward also costs less to enter than ours.
MOST_ROWS, MOST_ROWS_IN_TRAINING = 512, 64
SMALLEST_WEIGHT, SMALLEST_WEIGHT_IN_TRAINING = 1 << 13, 1 << 18
# Each result ends in a sum over a vector's lanes, which short rows do not repay.
SHORTEST_OF_MANY_ROWS = 128
# Torch's BLAS is tuned for Intel's CPUs. There it takes many rows, and one float32 row with a
# weight that is larger than the caches.
MOST_ROWS_ON_INTEL, LARGEST_WEIGHT_OF_ONE_ROW_ON_INTEL = 128, 1 << 22
# On another maker's CPU with AVX-512, the kernels train any larger float32 product.
FEWEST_ROWS_TO_OUTRUN_BLAS, SMALLEST_WEIGHT_TO_OUTRUN_BLAS = 64, 1 << 16
# With less work, that gains less than a served call costs.
SMALLEST_SERVED_WORK_TO_OUTRUN_BLAS = 1 << 23
# Torch has finished a smaller float32 projection of a query before our kernel has been chosen.
SMALLEST_PROJECTION = 1 << 19
# A smaller weight's gradient is written and added sooner than its parts are saved.
SMALLEST_DEFERRED_WEIGHT = 1 << 16
# On a CPU, fewer elements of keys and values get their gradients from each step, for that reason.
SMALLEST_DEFERRED_KEYS = 1 << 16
# Linear layers and LSTMs with fewer weights in all are through sooner as floats.
SMALLEST_INT8_MODEL = 1 << 14
# Below this, int8 gains a Transformer's layer less than leaving torch's fused operator loses.
SMALLEST_WEIGHT_OF_AN_ENCODER_LAYER = 1 << 18

# ---- Dot scores ----

# Torch's products take over from more queries for each row of keys, unless the whole call has few
# pairs of a query and a key.
MOST_QUERIES_OF_A_DOT_KERNEL, MOST_PAIRS_OF_A_DOT_KERNEL = 64, 1 << 13

# ---- When to capture ----

# A capture takes seconds, and the first also loads Dynamo. These count small steps, and a larger
# step counts as several.
STEPS_BEFORE_FIRST_CAPTURE, STEPS_BEFORE_CAPTURE = 5000, 1500
# As written, an operator and each element of its result take as long as this many multiply-adds.
WORK_OF_A_SMALL_STEP, WORK_OF_AN_OPERATOR, WORK_OF_AN_ELEMENT_IN_TORCH = 1 << 23, 1 << 17, 16
# With and without padding, and a first step that differs. The wait doubles with each after those.
USUAL_CAPTURES = 4
# Repeated calls of a method before its first capture, and the factor by which a failure delays it.
CALLS_BEFORE_CAPTURE, GROWTH_OF_THE_WAIT = 2, 256
# Once there is a capture, what fails is mostly a rare kind of call, such as a first step.
CALLS_BEFORE_ANOTHER, GROWTH_FOR_ANOTHER = 3, 8
# After a method's usual captures, the calls that missed must add up to this many small steps.
STEPS_TO_REPAY_A_CAPTURE = 8192
# A value that kept changing is looked at again after this many calls, which is more than a batch.
CALLS_TO_SETTLE = 512
# Each capture that is kept is tried at a miss. Several in a row without a hit mean a counter.
MOST_CAPTURES, MOST_CAPTURES_WITHOUT_HIT = 12, 2
# Tracing takes milliseconds for each node, so it ends soon after it has entered a loop.
MOST_NODES, MOST_USES_OF_A_PARAMETER = 1500, 6
# A call that repeats a method this often is a loop. With this many layers, its step is inline.
CALLS_OF_A_LOOP, LAYERS_OF_A_STEP = 3, 3
# Counting calls costs a small decoder a sixth of its time, so it pauses where nothing was found.
UNCOUNTED_CALLS = 32

# ---- What repays a served call ----

# A served call costs about 0.1 ms. This much work or this many operators repay that.
SMALLEST_WORK, FEWEST_OPERATORS = 1 << 19, 16
WORK_OF_AN_ELEMENT, WORK_OF_AN_ELEMENT_ON_A_GPU = 8, 64
# Torch is through with a smaller layer before its guards have been checked.
SMALLEST_LAYER = 1 << 20
# With gradients, torch is through with fewer elements before our functions have been entered.
SMALLEST_FUSED_IN_TRAINING = 1 << 16
# Comparing a weight reads it twice, which takes as long as multiplying it by a few rows.
FEWEST_HOISTED_ROWS = 8
# Sharing a result between steps costs autograd two more nodes.
SMALLEST_HOISTED_IN_TRAINING = 1 << 21
# A capture keeps this much scratch, for this many sizes, so that a short loop allocates none.
MOST_KEPT_SCRATCH, MOST_KEPT_SIZES = 1 << 16, 16
# A kernel forms the projection of this many features sooner than it reads the result.
WIDEST_LOW_RANK = 64
# Earlier attention weights have a channel or two. With more, it may be the keys that are convolved.
MOST_CHANNELS_OF_A_LOCATION = 4
# A CPU's kernel keeps up with torch's convolution at 242 channels times taps, and not at 484.
MOST_TAPS_OF_A_LOW_RANK_TERM = 256
# A table is compared whole if the product that its rows go into does this much for each element.
WORK_FOR_A_COMPARED_ELEMENT = 16

# ---- A search ----

# From this width on, a kernel ranks a sentence's beams together. Each alone would cost W * W.
WIDE_BEAM = 16
# A few rows cost a kernel no more than one does, and each new shape costs time.
FREE_ROWS = 6
# With fewer queries the CPU's kernels take another form of tanh for large inputs. A sentence's last
# bits would then depend on how far its batch has narrowed, and int8 magnifies them.
FEWEST_SLOTS = 4
# Asking a device which sentences have finished makes the host wait for it.
SYNC_INTERVAL = 8

# ---- A loaded decoder ----

# A step has work for only a few threads, and all of a team spin while they wait for it.
MOST_THREADS_OF_A_LOADED_DECODER = 8
# The bytes of a table with each token's share of the products. A larger one slows loading.
LARGEST_TABLE = 32 << 20
# With fewer outputs, most lanes of a packed weight's tile would be idle.
FEWEST_PACKED_OUTPUTS = 32

# ---- On a GPU ----

# A CUDA graph of fewer operators saves less than a served call costs, unless its attention is
# large. A product counts as two operators, and a cell as four.
FEWEST_OPERATORS_OF_A_GRAPH, SMALLEST_WORK_OF_A_SHORT_GRAPH = 15, 1 << 30
# Without a CUDA graph a served call takes the host a millisecond or two, as this does an H100.
SMALLEST_WORK_ON_A_GPU = 1 << 34
# With fewer elements in its state, a step waits for the host, which runs it as written sooner.
SMALLEST_STATE_WITHOUT_A_GRAPH = 1 << 22
# A smaller product is over before its inputs have been compared.
SMALLEST_SKIPPED = 1 << 28
# A CUDA graph copies its inputs whole. This many elements that it does not use are no matter.
MOST_UNUSED_COPIED = 1 << 20
# A call without its CUDA graph takes the host several times as long as it would as written. So
# beyond the first such calls, only one in so many is allowed.
FIRST_SLOW_CALLS, CALLS_FOR_A_SLOW_ONE = 256, 64

# ---- Kernels inside a Program ----

# From this much work a convolution, and from this many elements a gather or a wide reduction, is
# faster in torch by more than the return to Python costs.
SMALLEST_CONVOLUTION_IN_TORCH, FEWEST_ELEMENTS_IN_TORCH = 1 << 24, 1 << 18
# What a size that is known only at run time counts as.
USUAL_SIZE = 8
