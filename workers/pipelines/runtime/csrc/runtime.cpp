// Runs a tensor program: AOTInductor graphs called in order on a file of registers, with jumps for
// the beam loop. program.py defines the instructions, and eager.py is the same machine in Python.
//
// The classes are registered with torch rather than pybind11. That needs no Python headers, and
// torch lets go of the GIL around each method.
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include <chrono>
#include <cmath>
#include <vector>

namespace volery {

using Tensors = std::vector<at::Tensor>;
using Registers = std::vector<int64_t>;

// How far the host may run ahead of a GPU in a run that has to pause in time.
constexpr int64_t kCallsAhead = 4;

class Graph : public torch::CustomClassHolder {
 public:
  // A single-threaded model records no events of its own, so a CUDA graph can capture it.
  explicit Graph(const std::string& package)
      : loader_(package, "model", /*run_single_threaded=*/true) {}

  Tensors run(Tensors inputs) { return loader_.run(inputs); }

 private:
  torch::inductor::AOTIModelPackageLoader loader_;
};

// A CUDA graph that stands for the calls from one instruction up to `end`, for one shape of their
// inputs. It reads and writes fixed buffers.
struct Recording {
  using Launch = int (*)(void* graph, void* stream);  // cuGraphLaunch, found at run time

  int64_t end;
  Registers inputs, outputs;
  Tensors input_buffers, output_buffers;
  Launch launch;
  void* graph;
};

struct Instruction {
  int64_t node;
  c10::intrusive_ptr<Graph> graph;  // null in a jump
  Registers inputs, outputs;        // a jump's input, if it has one, is its condition
  int64_t target = 0;
  std::vector<Recording> recordings = {};
};

class Runtime : public torch::CustomClassHolder {
 public:
  Runtime(int64_t registers, int64_t nodes, c10::Device device)
      : registers_(registers), seconds_(nodes), device_(device) {}

  void add_call(int64_t node, c10::intrusive_ptr<Graph> graph, Registers inputs,
                Registers outputs) {
    program_.push_back({node, std::move(graph), std::move(inputs), std::move(outputs)});
  }

  void add_jump(int64_t node, int64_t target, Registers condition) {
    program_.push_back({node, {}, std::move(condition), {}, target});
  }

  void add_recording(int64_t first, int64_t end, Registers inputs, Tensors input_buffers,
                     Registers outputs, Tensors output_buffers, int64_t launch, int64_t graph) {
    program_.at(first).recordings.push_back({end, std::move(inputs), std::move(outputs),
                                             std::move(input_buffers), std::move(output_buffers),
                                             reinterpret_cast<Recording::Launch>(launch),
                                             reinterpret_cast<void*>(graph)});
  }

  // Fills registers, and goes back to the first instruction.
  void start(Registers registers, Tensors values) {
    assign(registers, std::move(values));
    std::fill(seconds_.begin(), seconds_.end(), 0);
    next_ = 0;
  }

  // Returns true at the program's end, or false between two calls once `seconds` have passed.
  bool advance(double seconds, int64_t stream) {
    c10::InferenceMode inference;
    double before = now();
    const double deadline = before + seconds;
    for (int64_t calls = 1; next_ < program_.size(); ++calls) {
      const Instruction& step = program_[next_];
      next_ = execute(step, reinterpret_cast<void*>(stream));
      const bool node_ends = next_ == program_.size() || program_[next_].node != step.node;
      if (node_ends || (std::isfinite(seconds) && calls % kCallsAhead == 0)) wait_for_device();
      const double after = now();
      seconds_[step.node] += after - before;
      if ((before = after) > deadline) break;
    }
    return next_ == program_.size();
  }

  // Runs a span of calls and never waits for the device, as a capture requires.
  void run_calls(int64_t first, int64_t end, Registers registers, Tensors values) {
    c10::InferenceMode inference;
    assign(registers, std::move(values));
    for (int64_t i = first; i < end; ++i) call(program_.at(i));
  }

  at::Tensor read(int64_t index) { return registers_.at(index); }

  std::vector<double> seconds() { return seconds_; }

 private:
  // Returns the instruction to go on with.
  size_t execute(const Instruction& step, void* stream) {
    if (!step.graph) {
      const bool taken = step.inputs.empty() || registers_[step.inputs[0]].item<bool>();
      return taken ? step.target : next_ + 1;
    }
    for (const Recording& recording : step.recordings) {
      if (fits(recording)) return replay(recording, stream);
    }
    call(step);
    return next_ + 1;
  }

  void call(const Instruction& step) {
    Tensors inputs;
    inputs.reserve(step.inputs.size());
    for (int64_t index : step.inputs) {
      TORCH_CHECK(registers_.at(index).defined(), "volery: register ", index, " is empty");
      inputs.push_back(registers_[index]);
    }
    assign(step.outputs, step.graph->run(std::move(inputs)));
  }

  bool fits(const Recording& recording) const {
    for (size_t i = 0; i < recording.inputs.size(); ++i) {
      if (registers_[recording.inputs[i]].sizes() != recording.input_buffers[i].sizes()) {
        return false;
      }
    }
    return true;
  }

  size_t replay(const Recording& recording, void* stream) {
    for (size_t i = 0; i < recording.inputs.size(); ++i) {
      recording.input_buffers[i].copy_(registers_[recording.inputs[i]]);
    }
    const int status = recording.launch(recording.graph, stream);
    TORCH_CHECK(status == 0, "volery: a CUDA graph failed to launch, with status ", status);
    assign(recording.outputs, recording.output_buffers);
    return recording.end;
  }

  void assign(const Registers& registers, Tensors values) {
    TORCH_CHECK(registers.size() == values.size(), "volery: one value a register");
    for (size_t i = 0; i < values.size(); ++i) registers_.at(registers[i]) = std::move(values[i]);
  }

  // Without it, a node's time on a GPU would be that of its launches.
  void wait_for_device() const {
    if (device_.is_cpu()) return;
    c10::impl::VirtualGuardImpl backend(device_.type());
    backend.synchronizeStream(backend.getStream(device_));
  }

  static double now() {
    const auto since = std::chrono::steady_clock::now().time_since_epoch();
    return std::chrono::duration<double>(since).count();
  }

  std::vector<Instruction> program_;
  Tensors registers_;
  std::vector<double> seconds_;
  c10::Device device_;
  size_t next_ = 0;
};

}  // namespace volery

TORCH_LIBRARY(volery_runtime, m) {
  using volery::Graph, volery::Runtime;
  m.class_<Graph>("Graph").def(torch::init<std::string>()).def("run", &Graph::run);
  m.class_<Runtime>("Runtime")
      .def(torch::init<int64_t, int64_t, c10::Device>())
      .def("add_call", &Runtime::add_call)
      .def("add_jump", &Runtime::add_jump)
      .def("add_recording", &Runtime::add_recording)
      .def("start", &Runtime::start)
      .def("advance", &Runtime::advance)
      .def("run_calls", &Runtime::run_calls)
      .def("read", &Runtime::read)
      .def("seconds", &Runtime::seconds);
}
