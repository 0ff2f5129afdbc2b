// Runs a tensor program: AOTInductor graphs called in order on a file of registers, with a loop for
// beam search. program.py defines the instructions, and eager.py is the same machine in Python.
//
// The classes are registered with torch rather than pybind11. That needs no Python headers, and
// torch lets go of the GIL around each method.
#include <c10/core/Event.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include <chrono>
#include <cmath>
#include <exception>
#include <optional>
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

static double now() {
  const auto since = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration<double>(since).count();
}

static c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// Times one run's nodes. On a GPU it queues events, so that the host need not wait.
class Stopwatch : public torch::CustomClassHolder {
 public:
  static constexpr int64_t kPause = -1;

  Stopwatch(int64_t nodes, c10::Device device) : nodes_(nodes), device_(device) {}

  // The time since the last lap was this node's.
  void lap(int64_t node) {
    Lap& lap = laps_.emplace_back(Lap{node, now(), std::nullopt});
    if (device_.is_cpu()) return;
    lap.event.emplace(device_.type(), c10::EventFlag::BACKEND_DEFAULT);  // the kind with a clock
    lap.event->record(current_stream(device_));
  }

  // The device must have caught up.
  std::vector<double> seconds() {
    std::vector<double> sums(nodes_);
    for (size_t i = 1; i < laps_.size(); ++i) {
      const Lap &began = laps_[i - 1], &ended = laps_[i];
      if (ended.node == kPause) continue;
      sums[ended.node] +=
          ended.event ? began.event->elapsedTime(*ended.event) / 1e3 : ended.time - began.time;
    }
    return sums;
  }

 private:
  struct Lap {
    int64_t node;
    double time;
    std::optional<c10::Event> event;
  };

  int64_t nodes_;
  c10::Device device_;
  std::vector<Lap> laps_;
};

struct Stream {
  c10::Stream stream;
  void* handle;  // the driver's
};

// devices.py's Streams, for the length of one call of `advance`. It ends on the thread's own.
class Fork {
 public:
  Fork(Stream own, const std::vector<Stream>& others)
      : own_(own), others_(others), forked_(others.size()) {}

  ~Fork() noexcept(false) {
    if (!std::uncaught_exceptions()) enter(0);
  }

  // Returns whether that is another stream than before.
  bool enter(int64_t number) {
    if (number == number_) return false;
    number_ = number;
    for (size_t i = 0; i < others_.size(); ++i) {
      if (!number && forked_[i]) wait(own_.stream, others_[i].stream);
      if (number == int64_t(i + 1) && !forked_[i]) wait(others_[i].stream, own_.stream);
      forked_[i] = number && (forked_[i] || number == int64_t(i + 1));
    }
    guard_.reset_stream(present().stream);
    return true;
  }

  const Stream& present() const { return number_ ? others_.at(number_ - 1) : own_; }

 private:
  static void wait(c10::Stream waiting, c10::Stream awaited) {
    c10::Event event(awaited.device_type());
    event.record(awaited);
    event.block(waiting);
  }

  Stream own_;
  const std::vector<Stream>& others_;
  std::vector<bool> forked_;
  int64_t number_ = 0;
  c10::OptionalStreamGuard guard_;
};

struct Buffers {
  Registers registers;
  Tensors tensors;
};

// eager.py's Replay, from the instruction that holds it up to `end`.
struct Replay {
  using Launch = int (*)(void* graph, void* stream);  // cuGraphLaunch, found at run time

  size_t end;
  Buffers resident, inputs, outputs;
  Launch launch;
  void* graph;
};

struct Instruction {
  int64_t node;
  c10::intrusive_ptr<Graph> graph;  // null in a loop's test
  Registers inputs, outputs;        // a test's inputs are its condition and its turns
  size_t body = 0, after = 0;
  std::vector<Replay> replays = {};
};

class Runtime : public torch::CustomClassHolder {
 public:
  Runtime(int64_t registers, int64_t nodes, c10::Device device)
      : registers_(registers), turns_(nodes), stream_of_(nodes), device_(device) {}

  void add_call(int64_t node, c10::intrusive_ptr<Graph> graph, Registers inputs,
                Registers outputs) {
    program_.push_back({node, std::move(graph), std::move(inputs), std::move(outputs)});
  }

  void add_loop_test(int64_t node, int64_t condition, int64_t turns, int64_t body, int64_t after) {
    program_.push_back({node, {}, {condition, turns}, {}, size_t(body), size_t(after)});
  }

  void add_replay(int64_t first, int64_t end, Registers resident, Tensors resident_tensors,
                  Registers inputs, Tensors input_buffers, Registers outputs,
                  Tensors output_buffers, int64_t launch, int64_t graph) {
    program_.at(first).replays.push_back({size_t(end),
                                          {std::move(resident), std::move(resident_tensors)},
                                          {std::move(inputs), std::move(input_buffers)},
                                          {std::move(outputs), std::move(output_buffers)},
                                          reinterpret_cast<Replay::Launch>(launch),
                                          reinterpret_cast<void*>(graph)});
  }

  void clear_replays() {
    for (Instruction& step : program_) step.replays.clear();
  }

  // `numbers` has each node's stream, or is empty. The rest describe the streams from 1 on.
  void use_streams(std::vector<int64_t> numbers, std::vector<int64_t> ids,
                   std::vector<int64_t> handles) {
    stream_of_ = std::move(numbers);
    stream_of_.resize(turns_.size());
    streams_.clear();
    for (size_t i = 0; i < ids.size(); ++i) {
      const auto stream = c10::Stream::unpack3(ids[i], device_.index(), device_.type());
      streams_.push_back({stream, reinterpret_cast<void*>(handles.at(i))});
    }
  }

  // Fills registers, and goes back to the first instruction.
  void start(Registers registers, Tensors values) {
    assign(registers, std::move(values));
    std::fill(turns_.begin(), turns_.end(), 0);
    stopwatch_ = c10::make_intrusive<Stopwatch>(turns_.size(), device_);
    next_ = 0;
  }

  // Returns true at the program's end, or false between two calls once `seconds` have passed.
  bool advance(double seconds, int64_t stream) {
    c10::InferenceMode inference;
    const double deadline = now() + seconds;
    stopwatch_->lap(Stopwatch::kPause);
    const bool may_pause_gpu = std::isfinite(seconds) && !device_.is_cpu();
    Fork fork({current_stream(device_), reinterpret_cast<void*>(stream)}, streams_);
    for (int64_t calls = 0;;) {
      const Instruction& step = program_.at(next_);
      if (fork.enter(stream_of_[step.node])) stopwatch_->lap(Stopwatch::kPause);
      next_ = step.graph ? execute(step, fork.present().handle) : test(step);
      const bool ended = next_ == program_.size();
      if (may_pause_gpu && step.graph && !ended && ++calls % kCallsAhead == 0) {
        current_stream(device_).synchronize();
      }
      const bool late = now() > deadline;
      if (ended || late || program_[next_].node != step.node) stopwatch_->lap(step.node);
      if (ended || late) return ended;
    }
  }

  // Makes a span's calls and never waits for the device, as a capture requires.
  void run_span(int64_t first, int64_t end, Registers registers, Tensors values) {
    c10::InferenceMode inference;
    assign(registers, std::move(values));
    for (int64_t i = first; i < end; ++i) call(program_.at(i));
  }

  at::Tensor read(int64_t index) { return registers_.at(index); }

  c10::intrusive_ptr<Stopwatch> stopwatch() { return stopwatch_; }

 private:
  // These two return the instruction to go on with.
  size_t test(const Instruction& loop) {
    const int64_t* bounds = registers_[loop.inputs[1]].const_data_ptr<int64_t>();
    int64_t& taken = turns_[loop.node];
    if (taken < bounds[0] || (taken < bounds[1] && registers_[loop.inputs[0]].item<bool>())) {
      ++taken;
      return loop.body;
    }
    return loop.after;
  }

  size_t execute(const Instruction& step, void* stream) {
    for (const Replay& replay : step.replays) {
      if (fits(replay)) return launch(replay, stream);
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

  bool fits(const Replay& replay) const {
    const Buffers &inputs = replay.inputs, &resident = replay.resident;
    for (size_t i = 0; i < inputs.registers.size(); ++i) {
      if (registers_[inputs.registers[i]].sizes() != inputs.tensors[i].sizes()) return false;
    }
    for (size_t i = 0; i < resident.registers.size(); ++i) {
      if (!registers_[resident.registers[i]].is_same(resident.tensors[i])) return false;
    }
    return true;
  }

  size_t launch(const Replay& replay, void* stream) {
    for (size_t i = 0; i < replay.inputs.registers.size(); ++i) {
      const at::Tensor &buffer = replay.inputs.tensors[i],
                       &value = registers_[replay.inputs.registers[i]];
      if (value.const_data_ptr() != buffer.const_data_ptr()) buffer.copy_(value);
    }
    const int status = replay.launch(replay.graph, stream);
    TORCH_CHECK(status == 0, "volery: a CUDA graph failed to launch, with status ", status);
    assign(replay.outputs.registers, replay.outputs.tensors);
    return replay.end;
  }

  void assign(const Registers& registers, Tensors values) {
    TORCH_CHECK(registers.size() == values.size(), "volery: one value a register");
    for (size_t i = 0; i < values.size(); ++i) registers_.at(registers[i]) = std::move(values[i]);
  }

  std::vector<Instruction> program_;
  Tensors registers_;
  std::vector<int64_t> turns_;  // that each node's loop has taken
  std::vector<int64_t> stream_of_;
  std::vector<Stream> streams_;
  c10::intrusive_ptr<Stopwatch> stopwatch_;
  c10::Device device_;
  size_t next_ = 0;
};

}  // namespace volery

TORCH_LIBRARY(volery_runtime, m) {
  using volery::Graph, volery::Runtime, volery::Stopwatch;
  m.class_<Graph>("Graph").def(torch::init<std::string>()).def("run", &Graph::run);
  m.class_<Stopwatch>("Stopwatch").def("seconds", &Stopwatch::seconds);
  m.class_<Runtime>("Runtime")
      .def(torch::init<int64_t, int64_t, c10::Device>())
      .def("add_call", &Runtime::add_call)
      .def("add_loop_test", &Runtime::add_loop_test)
      .def("add_replay", &Runtime::add_replay)
      .def("clear_replays", &Runtime::clear_replays)
      .def("use_streams", &Runtime::use_streams)
      .def("start", &Runtime::start)
      .def("advance", &Runtime::advance)
      .def("run_span", &Runtime::run_span)
      .def("read", &Runtime::read)
      .def("stopwatch", &Runtime::stopwatch);
}

// kernels/gpu/kernels.py declares it.
TORCH_LIBRARY_IMPL(volery_gpu, CompositeExplicitAutograd, m) {
  m.impl("add_product", [](const at::Tensor& sums, const at::Tensor& x, const at::Tensor& weight) {
    sums.addmm_(x, weight.t());
  });
}
