// A list of calls of torch's operators on numbered values. operator_list.py writes it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/custom_class.h>

#include "op.h"

namespace volery {

class OperatorList : public torch::CustomClassHolder {
 public:
  // A constant, or the place of an input. The inputs come first. Returns its number.
  int64_t add_value(c10::IValue value) {
    values_.push_back(std::move(value));
    last_reader_.push_back(0);
    return values_.size() - 1;
  }

  // Returns the number of the call's one result.
  int64_t add_call(std::string name, std::string overload, std::vector<int64_t> arguments) {
    for (int64_t number : arguments) last_reader_.at(number) = calls_.size();
    auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
    calls_.push_back({op, std::move(arguments), add_value({})});
    return calls_.back().result;
  }

  // Returns the last call's result. Each other one is freed after its last reader.
  Tensor run(c10::List<MaybeTensor> inputs) {
    std::vector<c10::IValue> values(values_.size()), stack;  // all but the constants
    for (size_t i = 0; i < inputs.size(); ++i) values.at(i) = inputs.get(i);
    for (size_t i = 0; const Call& call : calls_) {
      for (int64_t number : call.arguments) {
        stack.push_back(values_[number].isNone() ? values[number] : values_[number]);
      }
      for (int64_t number : call.arguments) {
        if (last_reader_[number] == i) values[number] = c10::IValue();
      }
      call.op.callBoxed(stack);
      values[call.result] = std::move(stack.back());
      stack.clear();
      ++i;
    }
    return values[calls_.back().result].toTensor();
  }

 private:
  struct Call {
    c10::OperatorHandle op;
    std::vector<int64_t> arguments;
    int64_t result;
  };

  std::vector<Call> calls_;
  std::vector<c10::IValue> values_;
  std::vector<size_t> last_reader_;  // for each value, a place in calls_
};

}  // namespace volery
