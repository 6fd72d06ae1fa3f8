// Stands in for any CUDA kernel by running the operator's CPU kernel on the same memory. New results are copied into
// tensors from the CUDA allocator. The work is done at once, unless the stream is stuck: then it is queued.
#include <ATen/CPUGeneratorImpl.h>
#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <cstdio>

#include "kernels.h"
#include "sim.h"
#include "tensors.h"

namespace sim {
namespace {

using at::Tensor;
using c10::IValue;

// The stream that torch is using on this device.
Stream* torch_stream(c10::DeviceIndex device) { return stream_of(c10::cuda::getCurrentCUDAStream(device), device); }

// The device that an argument names, or else that of the first CUDA tensor.
std::optional<c10::Device> device_of(const c10::Stack& arguments) {
  std::optional<c10::Device> device;
  for (auto& argument : arguments) {
    if (argument.isDevice()) {
      device = argument.toDevice();
    }
    for_each_tensor(argument, [&](const Tensor& tensor) {
      if (!device && tensor.is_cuda()) {
        device = tensor.device();
      }
    });
  }
  return device;
}

// Draws follow from the card's generator, so that its saved state reproduces them.
uint64_t next_seed(at::Generator generator) {
  std::lock_guard lock(generator.mutex());
  auto offset = generator.get_offset();
  generator.set_offset(offset + 4);                                             // it must stay a multiple of four
  return generator.current_seed() * 6364136223846793005 + offset * 2654435761;  // large odd numbers, to mix the two
}

// A call of a CPU kernel. It owns no CUDA tensor, so it can be queued without changing when memory is freed.
struct HostKernel {
  c10::OperatorHandle op;
  c10::Stack arguments;
  std::optional<uint64_t> seed;               // if it draws random numbers
  std::optional<at::ScalarType> result_type;  // if the CUDA kernel's differs from the CPU kernel's

  c10::Stack run() const {
    PlainDispatch plain;
    c10::Stack stack = arguments;
    for (auto& value : stack) {
      if (value.isGenerator()) {
        value = IValue();  // the kernel then uses the CPU's default one
      }
    }
    auto generator = at::detail::getDefaultCPUGenerator();
    Tensor saved_state;
    if (seed) {
      saved_state = generator.get_state();
      generator.set_current_seed(*seed);
    }
    op.callBoxed(stack);
    if (seed) {
      generator.set_state(saved_state);
    }
    if (result_type && !op.schema().is_mutable()) {
      stack[0] = stack[0].toTensor().to(*result_type);
    }
    return stack;
  }
};

// Runs on a stream's thread, where nobody could catch an error. There is one target for each tensor in the results.
void run_queued(const HostKernel& kernel, const std::vector<Tensor>& targets) {
  PlainDispatch plain;
  size_t next = 0;
  try {
    for (auto& result : kernel.run()) {
      for_each_tensor(result, [&](const Tensor& computed) {
        const Tensor& target = targets[next++];
        if (target.defined()) {
          target.copy_(computed);
        }
      });
    }
  } catch (const c10::Error& error) {
    fprintf(stderr, "cudasim: a queued kernel failed: %s\n", error.what_without_backtrace());
  }
}

// One call of a CUDA operator on the current device.
class Launch {
 public:
  Launch(const c10::OperatorHandle& op, const c10::Stack& given)
      : op_(op),
        schema_(op.schema()),
        name_(schema_.name()),
        given_(given),
        device_(at::kCUDA, c10::cuda::current_device()),
        stream_(torch_stream(device_.index())),
        kernel_{op} {}

  void run(c10::Stack* out) {
    alias_arguments();
    PlainDispatch plain;
    adapt_softmax();
    choose_seed();
    if (synchronizes()) {
      count_sync();
    }
    std::optional<c10::Stack> provisional;
    if (can_be_queued() && stuck(stream_)) {
      provisional = provisional_results();
    }
    if (provisional) {
      run_later(*provisional, out);
    } else {
      run_now(out);
    }
  }

 private:
  struct Aliased {
    Tensor on_card;
    Tensor on_host;
  };

  // Preparing the CPU kernel's arguments.

  void alias_arguments() {
    for (size_t i = 0; i < given_.size(); i++) {
      writes_arguments_ |= is_written(i);
      if (given_[i].isDevice()) {
        kernel_.arguments.emplace_back(c10::Device(at::kCPU));
      } else {
        kernel_.arguments.push_back(map_tensors(given_[i], [&](const Tensor& tensor) { return admit(tensor, i); }));
      }
    }
  }

  bool is_written(size_t position) const {
    auto* alias = schema_.arguments()[position].alias_info();
    return alias && alias->isWrite();
  }

  bool is_copy() const { return name_ == "aten::copy_"; }

  bool holds_indices(size_t position) const { return given_[position].isOptionalTensorList(); }

  // Notes what this tensor means for the launch, and returns what the CPU kernel gets in its place.
  Tensor admit(const Tensor& tensor, size_t position) {
    check_device(tensor, position);
    // How many elements a boolean mask selects has to be read back from the card.
    arguments_synchronize_ |= holds_indices(position) && tensor.scalar_type() == at::kBool;
    // An empty out= tensor gets its size from the kernel, and the caller needs that size now.
    must_run_now_ |= schema_.arguments()[position].is_out() && tensor.numel() == 0;
    if (tensor.is_cuda()) {
      if (tensor.device() != device_) {
        drain(torch_stream(tensor.device().index()));
      }
      aliases_.push_back({tensor, host_alias(tensor)});
      return aliases_.back().on_host;
    }
    if (is_copy()) {
      bool non_blocking = given_[2].toBool();
      arguments_synchronize_ |= !non_blocking;
      must_run_now_ |= !tensor.is_pinned();  // a copy to or from pageable memory waits too
    }
    return tensor;
  }

  // The CPU kernel sees only CPU tensors, so the check that CUDA kernels make is repeated here.
  void check_device(const Tensor& tensor, size_t position) const {
    if (tensor.device() == device_) {
      return;
    }
    bool mixes_devices = is_copy() || name_.find("_fused_") != std::string::npos || name_ == "aten::_ctc_loss";
    bool is_scalar = tensor.is_cpu() && tensor.dim() == 0 && !is_written(position);
    TORCH_CHECK(mixes_devices || holds_indices(position) || is_scalar,
                "Expected all tensors to be on the same device, but found at least two devices, ", device_, " and ",
                tensor.device(), "! (in ", name_, ")");
  }

  // CUDA's softmax can turn half into float, and its gradient back. The CPU's cannot, so we convert around it.
  void adapt_softmax() {
    auto& arguments = kernel_.arguments;
    if (name_ == "aten::_softmax" || name_ == "aten::_log_softmax") {
      IValue& half_to_float = arguments[2];
      if (half_to_float.toBool()) {
        drain(stream_);  // the conversion reads the input now
        arguments[0] = arguments[0].toTensor().to(at::kFloat);
        half_to_float = false;
      }
    } else if (name_ == "aten::_softmax_backward_data" || name_ == "aten::_log_softmax_backward_data") {
      IValue& input_type = arguments[3];
      kernel_.result_type = input_type.toScalarType();
      input_type = arguments[0].toTensor().scalar_type();
    }
  }

  // The attention kernels are tagged as random for their dropout, but sim::attention gives them none.
  void choose_seed() {
    if (!op_.hasTag(at::Tag::nondeterministic_seeded) || name_.find("attention") != std::string::npos) {
      return;
    }
    auto given = std::ranges::find_if(given_, [](const IValue& value) { return value.isGenerator(); });
    auto generator = given != given_.end() ? given->toGenerator() : at::globalContext().defaultGenerator(device_);
    kernel_.seed = next_seed(generator);
  }

  // Deciding when it runs.

  // Whether the host would wait on a real card. `index` is tagged for the sake of masks, which admit() looks for.
  bool synchronizes() const {
    return arguments_synchronize_ || op_.hasTag(at::Tag::data_dependent_output) ||
           (op_.hasTag(at::Tag::dynamic_output_shape) && name_ != "aten::index");
  }

  bool makes_new_results() const {
    return std::ranges::any_of(schema_.returns(), [](auto& result) { return !result.alias_info(); });
  }

  // A kernel that makes new results runs twice when it is queued, so it must not also write to its arguments.
  bool can_be_queued() const {
    return !synchronizes() && !must_run_now_ && !(writes_arguments_ && makes_new_results());
  }

  // Results with the right shapes, before the inputs are ready. There are none if stale inputs make the kernel fail.
  std::optional<c10::Stack> provisional_results() const {
    if (!makes_new_results()) {
      return returned_arguments();
    }
    try {
      return kernel_.run();
    } catch (const c10::Error&) {
      return std::nullopt;
    }
  }

  // What an in-place or out= operator returns.
  c10::Stack returned_arguments() const {
    c10::Stack results;
    for (auto& result : schema_.returns()) {
      for (size_t i = 0; i < given_.size(); i++) {
        auto* alias = schema_.arguments()[i].alias_info();
        if (alias && *alias == *result.alias_info()) {
          results.push_back(kernel_.arguments[i]);
        }
      }
    }
    return results;
  }

  // Running it, and handing back the results.

  void run_now(c10::Stack* out) {
    drain(stream_);
    c10::Stack results = kernel_.run();
    if (writes_arguments_) {
      copy_back_resized_arguments();
    }
    for (auto& result : results) {
      out->push_back(map_tensors(result, [&](const Tensor& computed) {
        auto [returned, target] = place(computed);
        if (target.defined()) {
          target.copy_(computed);
        }
        return returned;
      }));
    }
  }

  void run_later(const c10::Stack& provisional, c10::Stack* out) {
    std::vector<Tensor> targets;
    for (auto& result : provisional) {
      out->push_back(map_tensors(result, [&](const Tensor& computed) {
        auto [returned, target] = place(computed);
        targets.push_back(target);
        return returned;
      }));
    }
    enqueue(stream_, [kernel = kernel_, targets] { run_queued(kernel, targets); });
  }

  // A kernel that resized an argument changed only the alias.
  void copy_back_resized_arguments() {
    for (auto& [on_card, on_host] : aliases_) {
      if (on_host.storage().data() != on_card.storage().data() || on_host.sizes() != on_card.sizes()) {
        on_card.resize_(on_host.sizes());
        host_alias(on_card).copy_(on_host);
      }
    }
  }

  struct Placement {
    Tensor returned;  // what the caller gets
    Tensor target;    // where the values have yet to be copied; undefined if they are in place
  };

  Placement place(const Tensor& computed) const {
    for (auto& [on_card, on_host] : aliases_) {
      if (on_host.is_same(computed)) {
        return {on_card, Tensor()};
      }
    }
    if (!makes_new_results()) {
      return {computed, Tensor()};  // a CPU tensor that the caller passed, as in a copy to the host
    }
    auto options = computed.options().device(device_);
    auto on_card = computed.is_non_overlapping_and_dense()
                       ? at::empty_strided(computed.sizes(), computed.strides(), options)
                       : at::empty(computed.sizes(), options);
    return {on_card, host_alias(on_card)};
  }

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  const std::string& name_;
  const c10::Stack& given_;
  const c10::Device device_;
  Stream* const stream_;
  HostKernel kernel_;
  std::vector<Aliased> aliases_;
  bool writes_arguments_ = false;
  bool arguments_synchronize_ = false;
  bool must_run_now_ = false;  // though it does not count as a sync
};

}  // namespace

void run_on_host(const c10::OperatorHandle& op, c10::Stack* stack) {
  c10::Stack given = torch::jit::pop(*stack, op.schema().arguments().size());
  c10::cuda::OptionalCUDAGuard guard(device_of(given));
  Launch(op, given).run(stack);
}

}  // namespace sim
