// The library's C interface. binding.py declares the same.
#pragma once

#include "ggml_layout.h"

namespace llamakv {
class Hook;
}

#pragma GCC visibility push(default)
extern "C" {

// Whether an instruction set, such as "avx2", is built in and this CPU claims to run it.
bool llamakv_supports(const char* isa);
// A packed copy's size over that of weights of this ggml type. Zero if those get none.
double llamakv_packed_ratio(int type);
// Null if the loaded ggml has the layout that we expect, and otherwise what differs.
const char* llamakv_verify(llamakv::Lookup lookup);
// The state for one context, or null. `lookup` is used only during the call. This is the first to
// run the instruction set, which must give a known product.
llamakv::Hook* llamakv_create(const char* isa, llamakv::Lookup lookup);
// Lets the hook keep this many bytes of packed weights, and of packed experts. It starts with none.
// Types whose ratio is over one get a copy only if it may be `expanded`.
void llamakv_allow_packing(llamakv::Hook* hook, size_t bytes, size_t expert_bytes, bool expanded);
// The size of the copies so far.
size_t llamakv_packed_bytes(llamakv::Hook* hook);
// For a scheduler, such as mtmd's, that gives BLAS and its like no nodes.
void llamakv_ignore_accelerators(llamakv::Hook* hook);
// For llama_context_params.cb_eval, with the hook as its user data.
bool llamakv_on_node(llamakv::Tensor* node, bool ask, void* hook);
// See Hook::running. Safe from any thread.
const char* llamakv_running(const llamakv::Hook* hook, size_t row);
// See Pruning::pruned_tasks. Between graphs only.
int llamakv_pruned_tasks(const llamakv::Hook* hook);
// For profiles, since ggml sees a convoy as one node. See Observer.
void llamakv_observe(llamakv::Hook* hook, void (*observer)(const llamakv::Tensor*, int));
void llamakv_destroy(llamakv::Hook* hook);
}
#pragma GCC visibility pop
