// Which nodes our kernels can compute. Everything else stays with llama.cpp.
#pragma once

#include "ggml_layout.h"

namespace llamakv {

class Support {
  public:
    explicit Support(Lookup lookup);

    bool attention(const Tensor& node) const;
    bool matmul(const Tensor& node) const;

  private:
    bool on_host(const Tensor& node) const;
    bool cpu_only(const Tensor& tensor) const;

    bool (*buffer_is_host_)(void*);
    const char* (*buffer_name_)(void*);
    int (*buffer_usage_)(void*);
};

}  // namespace llamakv
