// Chooses which of torch's CUDA kernels to replace, and registers the replacements with its dispatcher.
#include "kernels.h"

#include <torch/library.h>

#include <regex>

namespace {

using c10::DispatchKey;

bool is_view(const c10::FunctionSchema& schema) {
  auto& results = schema.returns();
  return !results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite();
}

bool needs_replacing(const c10::OperatorHandle& op) {
  // Left to torch. Most of these only allocate or change metadata, which must go through the CUDA allocator.
  static const std::regex kept(
      "aten::(empty.*|resize_.*|_resize_output_|set_|is_set_to|record_stream|_efficientzerotensor|.*sparse.*|"
      "_fused_rms_norm.*|_assert_async)");
  // These have no CUDA kernel of their own: they choose one by device inside, or are called by sim::attention.
  static const std::regex added(
      "aten::(copy_|convolution|convolution_backward|_scaled_dot_product_flash_attention_for_cpu.*)");

  auto& name = op.operator_name().name;
  if (op.hasKernelForDispatchKey(DispatchKey::CUDA)) {
    return !is_view(op.schema()) && !std::regex_match(name, kept);
  }
  return std::regex_match(name, added);
}

// The CPU's foreach kernel is a loop over the single operation, which checks devices and takes memory tensor by tensor.
void run_as_loop(const c10::OperatorHandle& op, c10::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

torch::CppFunction replacement_for(const std::string& name) {
  if (name.starts_with("aten::_foreach_")) {
    return torch::CppFunction::makeFromBoxedFunction<run_as_loop>();
  }
  return torch::CppFunction::makeFromBoxedFunction<sim::run_on_host>();
}

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

// Called once by cudasim_hook.py, while torch is being imported.
extern "C" void cudasim_install() {
  IgnoreWarnings ignore;  // torch warns about a kernel that is overridden
  c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
  // Never destroyed, since that would undo the registrations.
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (op && name.name.starts_with("aten::") && needs_replacing(*op)) {
      aten.impl(c10::toString(name).c_str(), torch::dispatch(DispatchKey::CUDA, replacement_for(name.name)));
    }
  }
  for (auto key : {DispatchKey::CUDA, DispatchKey::AutogradCUDA}) {
    aten.impl("scaled_dot_product_attention", torch::dispatch(key, sim::attention));
  }
  at::globalContext().setUserEnabledCuDNN(false);
}
