// Times each node of a step for profile.py, from inside llama.cpp's own threads.
//
// The hook reports each of our nodes, and ggml asks the abort callback after each of its own. Both
// do so on the first thread and before the barrier. So a node's time includes the wait for the
// slowest thread of the node before it.
#include <chrono>
#include <string>
#include <utility>
#include <vector>

#include "ggml_layout.h"

namespace {

using namespace llamakv;
using Clock = std::chrono::steady_clock;

struct Node {
    const Tensor* tensor;
    const char* operation;
};

bool (*hook)(Tensor*, bool, void*);
const char* (*describe)(const Tensor*);
std::vector<Node> nodes;
std::vector<double> seconds;
size_t next;
Clock::time_point last;
bool in_convoy;  // Whether ggml has yet to ask after our last node.

bool is_computed(const Tensor& node) { return !moves_no_data(node.op) && node.flags & kCompute; }

// ggml multiplies a norm by its weights in the same pass.
bool is_fused(size_t i) {
    return i + 1 < nodes.size() && nodes[i].tensor->op == Op::RmsNorm &&
           nodes[i + 1].tensor->op == Op::Mul && nodes[i + 1].tensor->src[0] == nodes[i].tensor;
}

void stop_clock() {
    const Clock::time_point now = Clock::now();
    seconds[next] = std::chrono::duration<double>(now - std::exchange(last, now)).count();
}

}  // namespace

extern "C" {

void profile_start(decltype(hook) kernels, decltype(describe) ggml_op_desc) {
    hook = kernels;
    describe = ggml_op_desc;
    nodes.clear();
    seconds.clear();
    next = 0;
}

// Graphs must not be reused, or our nodes would come back under the name CUSTOM.
bool profile_on_node(Tensor* node, bool ask, void* user) {
    nodes.push_back({node, describe(node)});
    seconds.push_back(0);
    if (user) hook(node, ask, user);
    last = Clock::now();
    return !ask;
}

void profile_after_ours(const Tensor* node, int) {
    while (nodes.at(next).tensor != node) next++;
    stop_clock();
    next++;
    in_convoy = true;
}

bool profile_after_node(void*) {
    if (std::exchange(in_convoy, false)) return false;
    while (next < nodes.size() && !is_computed(*nodes[next].tensor)) next++;
    if (next == nodes.size()) return false;
    stop_clock();
    next += is_fused(next) ? 2 : 1;
    return false;
}

// A line for each computed node: its operation, who ran it, its first source's name, its seconds.
const char* profile_report() {
    static std::string report;
    report.clear();
    for (size_t i = 0; i < nodes.size(); i++) {
        if (!seconds[i]) continue;
        const Tensor& node = *nodes[i].tensor;
        report += std::string(nodes[i].operation) + '\t' +
                  (node.op == Op::Custom ? "llamakv" : "llama.cpp") + '\t' + node.src[0]->name +
                  '\t' + std::to_string(seconds[i] * 1e6) + "e-6\n";
    }
    return report.c_str();
}
}
