#include <thread>

#include "cpu/dispatch.h"
#include "cpu/runtime.h"
#include "serve.h"

using namespace attnfast;

namespace {

// Three threads cut work unevenly, unlike the two or four of most machines.
int32_t thread_count(uint32_t* count) {
  *count = 3;
  return 0;
}

int32_t parallel_for(int64_t begin, int64_t end, int64_t, cpu::ThreadPool::Body body,
                     void* context) {
  std::vector<std::thread> threads;
  for (int64_t at = begin; at < end; ++at) threads.emplace_back(body, at, at + 1, context);
  for (std::thread& thread : threads) thread.join();
  return 0;
}

void serve_decoding(const std::string& variant, const std::string& kernel) {
  using testing::receive;
  cpu::decoding::CallBuilder builder(receive<cpu::decoding::Options>());
  std::vector<testing::Received> tensors(receive<int64_t>());
  for (testing::Received& tensor : tensors) {
    const std::string name = testing::receive_text();
    dlpack::View view{};
    view.device = dlpack::kCpu;
    view.code = static_cast<dlpack::Code>(receive<int64_t>());
    view.bits = receive<int64_t>();
    view.rank = receive<int64_t>();
    std::vector<int64_t> layout(2 * view.rank);
    receive(layout.data(), layout.size() * sizeof(int64_t));
    receive(tensor);
    view.sizes = layout.data(), view.strides = layout.data() + view.rank, view.data = tensor.data();
    builder.add(name, view);
  }
  cpu::run(variant, kernel, builder.call());
  testing::send_back(tensors);
}

}  // namespace

int main() {
  cpu::use_thread_pool({parallel_for, thread_count});
  const std::string decoding = "decoding ";
  for (;;) {
    const std::string variant = testing::receive_text(), kernel = testing::receive_text();
    if (kernel.rfind(decoding, 0) == 0) {
      serve_decoding(variant, kernel.substr(decoding.size()));
    } else {
      testing::serve_attention([&](const Problem& problem) { cpu::run(variant, kernel, problem); });
    }
  }
}
