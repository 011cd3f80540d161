#include <thread>

#include "amx_emulator.h"
#include "cpu/dispatch.h"
#include "cpu/program/program.h"
#include "cpu/runtime.h"
#include "serve.h"

using namespace attnfast;
using testing::receive;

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

// Tensors with their names, as DLPack describes them.
struct Described {
  std::vector<testing::Received> tensors;
  std::vector<std::string> names;
  std::vector<std::vector<int64_t>> layouts;
  std::vector<dlpack::View> views;

  Described() : tensors(receive<int64_t>()) {
    for (testing::Received& tensor : tensors) {
      names.push_back(testing::receive_text());
      dlpack::View& view = views.emplace_back();
      view.device = dlpack::kCpu;
      view.code = static_cast<dlpack::Code>(receive<int64_t>());
      view.bits = receive<int64_t>();
      view.rank = receive<int64_t>();
      std::vector<int64_t>& layout = layouts.emplace_back(2 * view.rank);
      receive(layout.data(), layout.size() * sizeof(int64_t));
      receive(tensor);
      view.sizes = layout.data(), view.strides = layout.data() + view.rank;
      view.data = tensor.data();
    }
  }
};

void serve_decoding(const std::string& variant, const std::string& kernel) {
  cpu::decoding::CallBuilder builder(receive<cpu::decoding::Options>());
  const Described given;
  for (size_t at = 0; at < given.views.size(); ++at) builder.add(given.names[at], given.views[at]);
  cpu::run(variant, kernel, builder.call());
  testing::send_back(given.tensors);
}

// The last tensor learns whether it ran to its end.
void serve_program(const std::string& variant) {
  const std::string code = testing::receive_text();
  std::vector<int64_t> sizes(receive<int64_t>());
  receive(sizes.data(), sizes.size() * sizeof(int64_t));
  const Described given;
  const cpu::program::Program program(cpu::build_named(variant), code, sizes, given.views);
  cpu::with_team([&] { *given.tensors.back().data() = program.run(); });
  testing::send_back(given.tensors);
}

}  // namespace

int main() {
  cpu::use_thread_pool({parallel_for, thread_count});
  const std::string decoding = "decoding ";
  for (;;) {
    const std::string variant = testing::receive_text(), kernel = testing::receive_text();
    if (kernel.rfind(decoding, 0) == 0) {
      serve_decoding(variant, kernel.substr(decoding.size()));
    } else if (kernel == "program") {
      serve_program(variant);
#ifdef ATTNFAST_EMULATE_AMX
    } else if (kernel == "count AMX products") {
      const Described given;
      const int64_t count = testing::amx::count_products();
      std::memcpy(given.tensors.back().data(), &count, sizeof count);
      testing::send_back(given.tensors);
#endif
    } else {
      testing::serve_attention([&](const Problem& problem) { cpu::run(variant, kernel, problem); });
    }
  }
}
