// The CUDA kernels and their launch arithmetic on the host. tests/targets/cuda.py is the other end.
#include <sys/mman.h>
#include <unistd.h>

#include <sstream>

#include "cuda/platform.cuh"
#include "cuda/run.h"
#include "serve.h"

using namespace attnfast;

namespace {

int64_t launches = 0;
int device = 0;

// Moves an input's rows 2^31 elements apart, with nothing readable between: a 32-bit offset faults.
void spread_rows(Operand& tensor, const Shape& shape, int64_t rows, int64_t width) {
  if (!tensor) return;
  const int64_t apart = int64_t{1} << 31, size = size_of(shape.dtype);
  void* space = mmap(nullptr, shape.batch * rows * apart * size, PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (space == MAP_FAILED) throw std::bad_alloc();
  for (int64_t row = 0; row < shape.batch * rows; ++row) {
    char* to = static_cast<char*>(space) + row * apart * size;
    mprotect(to, round_up(width * size, getpagesize()), PROT_READ | PROT_WRITE);
    const int64_t offset = tensor.offset(row / rows, row % rows);
    std::memcpy(to, static_cast<char*>(tensor.data) + offset * size, width * size);
  }
  tensor = {space, {rows * apart, apart, 1}};
}

}  // namespace

int simt::enqueue(const void*, const Launch& launch) { return ++launches, launch.run(), 0; }
int& simt::current_device() { return device; }

int main() {
  testing::serve([](const std::string& variant, const std::string& kernel, Problem problem) {
    cuda::Queue queue{};
    std::string option;  // "spread", or the site of a barrier to drop
    std::istringstream(variant) >> queue.multiprocessors >> queue.blocks_each >>
        queue.smallest_split >> queue.largest_grid >> option;
    if (option == "spread") {
      spread_rows(problem.query, problem, problem.queries, problem.width);
      spread_rows(problem.key, problem, problem.keys, problem.width);
      spread_rows(problem.value, problem, problem.keys, problem.value_width);
    }
    simt::drop_barrier(option);
    launches = 0;
    const int64_t missing_workspace = cuda::run(kernel, problem, queue);
    const int64_t reply[] = {missing_workspace, launches};
    std::fwrite(reply, sizeof reply, 1, stdout);
  });
}
