// Stands in for llama.cpp, so that the tests can run the hook under an emulator or a sanitizer.
// Usage: driver ISA. It obeys the commands that driver.py writes to its standard input. An ISA such
// as "avx2+tiles" adds the tile kernels, on the model in tile_model.h.
#include <sys/resource.h>

#include <cstring>
#include <deque>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

#include "api.h"
#include "hook.h"
#include "operations/attention_plan.h"

// clang-format off
namespace llamakv {
namespace avx512_model { extern const TileKernels tile_kernels; }
namespace avx512bw_model { extern const TileKernels tile_kernels; }
namespace avx2_model { extern const TileKernels tile_kernels; }
namespace neon_model { extern const TileKernels tile_kernels; }
}  // namespace llamakv
// clang-format on

#if defined(__x86_64__) && defined(__linux__)
// The start of what the compiler's runtime has read from CPUID. Its layout is part of the ABI.
extern "C" volatile unsigned cpu_maker asm("__cpu_model");
#endif

using namespace llamakv;

namespace {

// A tensor, which is also its own ggml buffer.
struct Entry {
    Tensor tensor{};
    std::vector<char> data;
    std::string buffer_name;
    int usage = 0;
};

std::deque<Entry> entries;

template <class T>
T next() {
    T value{};
    std::cin >> value;
    return value;
}

Entry& next_entry() { return entries.at(next<size_t>()); }

bool is_host(Entry* entry) { return entry->buffer_name != "GPU"; }
const char* name_of(Entry* entry) { return entry->buffer_name.c_str(); }
int usage_of(Entry* entry) { return entry->usage; }

// One accelerator, which wants the nodes whose buffers have this usage.
constexpr int kAccelerated = 7;
size_t device_count() { return 1; }
void* device(size_t) { return &entries; }
int device_type(void*) { return 3; }
bool device_supports(void*, const Tensor* node) {
    return usage_of(static_cast<Entry*>(node->buffer)) == kAccelerated;
}

// Has driver.py do the work of the dequantize function that was last looked up.
std::string dequantizer;
void dequantize(const char* blocks, char* weights, int64_t count) {
    std::cout << dequantizer << ' ' << count << std::endl;
    std::cout.write(blocks, next<size_t>()).flush();
    std::cin.ignore(1).read(weights, count * sizeof(float));
}

void* lookup(const char* name) {
    if (std::strstr(name, "dequantize")) {
        dequantizer = name;
        return reinterpret_cast<void*>(dequantize);
    }
    if (std::strstr(name, "dev_count")) return reinterpret_cast<void*>(device_count);
    if (std::strstr(name, "dev_get")) return reinterpret_cast<void*>(device);
    if (std::strstr(name, "dev_type")) return reinterpret_cast<void*>(device_type);
    if (std::strstr(name, "dev_supports")) return reinterpret_cast<void*>(device_supports);
    if (std::strstr(name, "is_host")) return reinterpret_cast<void*>(is_host);
    if (std::strstr(name, "usage")) return reinterpret_cast<void*>(usage_of);
    return reinterpret_cast<void*>(name_of);
}

// Defines a new tensor, or another in an old one's place, as llama.cpp does
// when it builds a graph.
void define() {
    const size_t index = next<size_t>();
    Entry& entry = index == entries.size() ? entries.emplace_back() : entries.at(index);
    Tensor& tensor = entry.tensor = Tensor{};
    tensor.type = static_cast<Type>(next<int>());
    tensor.op = static_cast<Op>(next<int>());
    next<std::string>().copy(tensor.name, sizeof tensor.name - 1);
    std::cin >> entry.buffer_name >> entry.usage;
    for (int64_t& count : tensor.ne) std::cin >> count;
    for (size_t& stride : tensor.nb) std::cin >> stride;
    for (int32_t& word : tensor.op_params) std::cin >> word;
    for (int i = 0; i < 7; i++) {
        if (const int source = next<int>(); source >= 0) tensor.src[i] = &entries.at(source).tensor;
    }
    entry.data.assign(next<size_t>(),
                      '\xff');  // NaNs, to show up whatever is not written.
    tensor.data = entry.data.data();
    tensor.buffer = &entry;
    tensor.flags = next<int>();
    if (const int viewed = next<int>(); viewed >= 0) {
        tensor.view_src = &entries.at(viewed).tensor;
        tensor.data = tensor.view_src->data + next<size_t>();
    }
}

void compute(Tensor* node, int threads) {
    CustomParams custom;
    std::memcpy(&custom, node->op_params, sizeof custom);
    std::vector<std::thread> pool;
    for (int i = 1; i < threads; i++) {
        pool.emplace_back(custom.function, node, i, threads, custom.user);
    }
    custom.function(node, 0, threads, custom.user);
    for (std::thread& thread : pool) thread.join();
}

int tasks, shared_tasks;

void count_task(const Tensor*, int threads) {
    tasks++;
    shared_tasks += threads > 1;
}

// Shows the hook every node, then computes those that it took. With no threads it abandons them.
// Prints which it took, and then how many tasks ran, how many were shared, and in how many convoys.
void run_graph(Hook* hook) {
    const int threads = next<int>();
    std::vector<Tensor*> nodes(next<size_t>());
    for (Tensor*& node : nodes) llamakv_on_node(node = &next_entry().tensor, true, hook);
    int convoys = tasks = shared_tasks = 0;
    for (Tensor* node : nodes) {
        std::cout << (node->op == Op::Custom) << ' ';
        if (node->op != Op::Custom || !(node->flags & kCompute) || !threads) continue;
        compute(node, threads);
        convoys++;
    }
    std::cout << tasks << ' ' << shared_tasks << ' ' << convoys << std::endl;
}

// Prints how many cells an attention node's plan reads, and how many pairs of
// token and cell.
void count_work(const AttentionKernels& kernels) {
    const Tensor& node = next_entry().tensor;
    const AttentionPlan plan(node, kernels);
    std::vector<char> scratch(plan.scratch_bytes(node));
    const AttentionJob job = plan.job(node, {}, scratch.data());
    int64_t cells = 0, pairs = 0;
    auto count = [&](const Piece& piece) {
        cells += piece.cell_count;
        pairs += piece.cell_count * piece.token_count;
    };
    for (int i = 0; i < job.narrow_count; i++) count(job.pieces[job.narrow[i]]);
    for (int i = 0; i < job.wide_count; i++) {
        if (!job.wide[i].kv_head && !job.wide[i].first_row) count(job.pieces[job.wide[i].piece]);
    }
    std::cout << cells << ' ' << pairs << std::endl;
}

void allow_new_memory(bool allowed) {
    rlimit limit;
    getrlimit(RLIMIT_AS, &limit);
    limit.rlim_cur = allowed ? limit.rlim_max : 0;
    setrlimit(RLIMIT_AS, &limit);
}

std::optional<InstructionSet> find_with_model(const std::string& name) {
    const size_t plus = name.find('+');
    const auto set = find_instruction_set(name.substr(0, plus).c_str());
    if (!set || plus == name.npos) return set;
#if defined(__x86_64__)
    if (name == "avx512+tiles") return set->with_tiles("model", avx512_model::tile_kernels);
    if (name == "avx512bw+tiles") return set->with_tiles("model", avx512bw_model::tile_kernels);
    return set->with_tiles("model", avx2_model::tile_kernels);
#else
    return set->with_tiles("model", neon_model::tile_kernels);
#endif
}

}  // namespace

int main(int argc, char** argv) {
    const auto set = argc == 2 ? find_with_model(argv[1]) : std::nullopt;
    if (!set || !set->works()) return 2;
    Hook* hook = new Hook(*set, lookup);
    llamakv_observe(hook, count_task);
    std::ios::sync_with_stdio(false);
    for (std::string command; std::cin >> command;) {
        if (command == "define") {
            define();
        } else if (command == "write") {
            std::vector<char>& data = next_entry().data;
            std::cin.ignore(1).read(data.data(), data.size());
        } else if (command == "read") {
            const std::vector<char>& data = next_entry().data;
            std::cout.write(data.data(), data.size()).flush();
        } else if (command == "run") {
            run_graph(hook);
        } else if (command == "count") {
            count_work(set->attention.kernels);
        } else if (command == "budget") {
            const size_t bytes = next<size_t>(), expert_bytes = next<size_t>();
            llamakv_allow_packing(hook, bytes, expert_bytes, next<bool>());
        } else if (command == "alone") {
            llamakv_ignore_accelerators(hook);
        } else if (command == "codebooks") {
            const bool read = read_codebooks(lookup);
            std::cout << "read " << read << std::endl;
#if defined(__x86_64__) && defined(__linux__)
        } else if (command == "maker") {
            cpu_maker = next<bool>() ? 2 : 1;
            std::cout << std::flush << bool(__builtin_cpu_is("amd")) << std::endl;
#endif
        } else if (command == "memory") {
            allow_new_memory(next<bool>());
        } else {
            return 2;
        }
    }
    llamakv_destroy(hook);
}
