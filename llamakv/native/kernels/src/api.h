// The library's C interface. binding.py declares the same.
#pragma once

#include "ggml_layout.h"

namespace llamakv {
class Hook;
}

#pragma GCC visibility push(default)
extern "C" {

// Whether "avx512", "avx2" or "neon" is built in and runs on this CPU.
bool llamakv_supports(const char* isa);
// Null if the loaded ggml has the layout that we expect, and otherwise what differs.
const char* llamakv_verify(llamakv::Lookup lookup);
// The state for one context, or null. `lookup` is used only during the call.
llamakv::Hook* llamakv_create(const char* isa, llamakv::Lookup lookup);
// Lets the hook keep this many bytes of packed weights. It starts with none.
void llamakv_allow_packing(llamakv::Hook* hook, size_t bytes);
// For llama_context_params.cb_eval, with the hook as its user data.
bool llamakv_on_node(llamakv::Tensor* node, bool ask, void* hook);
// The bits of Hook::Kernel that have taken a node. Safe from any thread.
unsigned llamakv_running(const llamakv::Hook* hook);
void llamakv_destroy(llamakv::Hook* hook);
}
#pragma GCC visibility pop
