// Serves kernel calls over standard input and output. tests/targets/remote.py is the other end.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

#include "common/problem.h"

namespace attnfast::testing {

inline void receive(void* to, size_t bytes) {
  if (bytes > 0 && std::fread(to, 1, bytes, stdin) != bytes) std::exit(0);
}

template <typename T>
T receive() {
  T value;
  receive(&value, sizeof value);
  return value;
}

inline std::string receive_text() {
  std::string text(receive<int64_t>(), ' ');
  receive(text.data(), text.size());
  return text;
}

inline Operand& operand_named(Problem& problem, const std::string& name) {
  for (const OperandKind& kind : kOperands) {
    if (name == kind.name) return problem.*kind.member;
  }
  throw std::invalid_argument("no operand is named " + name);
}

// An allocation that ends with the tensor and is as misaligned as it was, for the sanitisers.
struct Received {
  std::unique_ptr<char[]> memory;
  int64_t misalignment, bytes;
  char* data() const { return memory.get() + misalignment; }
};

inline void receive(Received& tensor) {
  tensor.misalignment = receive<int64_t>();
  tensor.bytes = receive<int64_t>();
  tensor.memory.reset(new char[tensor.misalignment + tensor.bytes]);
  receive(tensor.data(), tensor.bytes);
}

inline void send_back(const std::vector<Received>& tensors) {
  for (const Received& tensor : tensors) std::fwrite(tensor.data(), 1, tensor.bytes, stdout);
  std::fputc('\n', stdout);
  std::fflush(stdout);
}

// Reads the rest of a request for an attention kernel, and calls run(problem).
template <typename Run>
void serve_attention(const Run& run) {
  Problem problem{};
  static_cast<Shape&>(problem) = receive<Shape>();
  std::vector<Received> tensors(receive<int64_t>());
  for (Received& tensor : tensors) {
    Operand& operand = operand_named(problem, receive_text());
    receive(operand.stride, sizeof operand.stride);
    receive(tensor);
    operand.data = tensor.bytes > 0 ? tensor.data() : nullptr;
  }
  run(problem);
  send_back(tensors);
}

// Calls run(variant, kernel, problem) for each request.
template <typename Run>
[[noreturn]] void serve(const Run& run) {
  for (;;) {
    const std::string variant = receive_text(), kernel = receive_text();
    serve_attention([&](const Problem& problem) { run(variant, kernel, problem); });
  }
}

}  // namespace attnfast::testing
