// Registers the CPU kernels as torch.ops.volery.*. kernels/reference states what each computes.
// They form one translation unit because torch's headers take most of the build time.
#include <torch/library.h>

#include "attention.h"
#include "delta_net.h"
#include "experts.h"
#include "linear.h"
#include "lora.h"
#include "operator_list.h"
#include "rowwise.h"
#include "sampling.h"
#include "two_way_attention.h"

TORCH_LIBRARY(volery, m) {
  m.class_<volery::OperatorList>("OperatorList")
      .def(torch::init())
      .def("add_value", &volery::OperatorList::add_value)
      .def("add_call", &volery::OperatorList::add_call)
      .def("run", &volery::OperatorList::run);
  m.def("panel_width() -> int", []() -> int64_t { return volery::kPanel; });
  m.def("fit_torch(int cores) -> ()", [](int64_t cores) { volery::Team::own().fit_torch(cores); });
  m.def("restore_torch() -> ()", [] { volery::Team::own().restore_torch(); });
  m.def("linear(Tensor x, Tensor weight, int width, Tensor? add) -> Tensor");
  m.def("gated_linear(Tensor x, Tensor weight, int width, Tensor? bias) -> Tensor");
  m.def(
      "gelu_linear(Tensor x, Tensor weight, int width, Tensor? bias, bool gated, bool tanh) -> "
      "Tensor");
  m.def(
      "lora(Tensor x, Tensor slots, Tensor down, Tensor up, Tensor ranks, int[] widths, "
      "Tensor? add) -> Tensor");
  m.def(
      "experts(Tensor x, Tensor scores, Tensor gate_up, Tensor down, Tensor? gate_up_bias, "
      "Tensor? down_bias, Tensor? scales, int top_k, bool renormalise, int activation, "
      "float slope, float limit) -> Tensor");
  m.def(
      "delta_net(Tensor mixed, Tensor gates, Tensor(a!) states, Tensor query_starts, Tensor "
      "kv_lens, "
      "Tensor state_slots, Tensor convolution, Tensor decay, Tensor norm, int key_heads, "
      "int key_dim, float eps) -> Tensor");
  m.def("layer_norm(Tensor x, Tensor? residual, Tensor weight, Tensor? bias, float eps) -> Tensor");
  m.def("two_way_attention(Tensor qkv, Tensor starts, int kv_heads, int reach) -> Tensor");
  m.def("rms_norm(Tensor x, Tensor weight, float eps) -> Tensor");
  m.def("silu_mul(Tensor gate_up) -> Tensor");
  m.def(
      "rope_store(Tensor qkv, Tensor(a!) cache, Tensor positions, Tensor slots, Tensor rope, "
      "Tensor? qk_norm, float eps, bool stores) -> Tensor");
  m.def(
      "attention(Tensor q, Tensor cache, Tensor query_starts, Tensor kv_lens, "
      "Tensor table_starts, Tensor block_table, Tensor? gaps, Tensor? suffixes, "
      "Tensor? members, Tensor? group_starts, Tensor? shared_lens, int window, "
      "Tensor? sinks) -> Tensor");
  m.def(
      "penalize(Tensor(a!) logits, Tensor logit_rows, Tensor table_rows, Tensor lengths, "
      "Tensor ids, Tensor terms) -> ()");
  m.def("score_floor(Tensor scores, Tensor top_k, Tensor top_p) -> Tensor");
  m.def("gumbel_argmax(Tensor scores, Tensor floor, Tensor keys) -> Tensor");
}

TORCH_LIBRARY_IMPL(volery, CPU, m) {
  m.impl("linear", volery::linear);
  m.impl("gated_linear", volery::gated_linear);
  m.impl("gelu_linear", volery::gelu_linear);
  m.impl("lora", volery::lora);
  m.impl("experts", volery::experts);
  m.impl("delta_net", volery::delta_net);
  m.impl("layer_norm", volery::layer_norm);
  m.impl("two_way_attention", volery::two_way_attention);
  m.impl("rms_norm", volery::rms_norm);
  m.impl("silu_mul", volery::silu_mul);
  m.impl("rope_store", volery::rope_store);
  m.impl("attention", volery::attention);
  m.impl("penalize", volery::penalize);
  m.impl("score_floor", volery::score_floor);
  m.impl("gumbel_argmax", volery::gumbel_argmax);
}
