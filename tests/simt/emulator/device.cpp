// The emulated device: its limits, and launches.
//
// A launch runs twice from the same memory, the second time with blocks, warps and lanes in reverse order.
// Unless it used atomics, both runs must leave the same bits, which exposes races in global memory.
#include <dlfcn.h>
#include <execinfo.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>
#include <stdexcept>

#include "emulator.h"

namespace simt {
namespace {

constexpr size_t kDefaultShared = 48 << 10;

// The most that any launch of a kernel asked for.
struct Usage {
  size_t threads, shared_bytes;
};

std::mutex mutex;
Device current;
std::map<std::pair<int, const void*>, size_t> allowed_shared;  // by device and kernel
std::map<const void*, Usage> launched;

Dl_info library() {
  Dl_info info;
  dladdr(&current, &info);
  return info;
}

ptrdiff_t offset_in_library(const void* code) {
  return static_cast<const char*>(code) - static_cast<const char*>(library().dli_fbase);
}

// What addr2line says of an address, without the emulator's own frames.
std::string describe(const void* code, const char* options) {
  std::ostringstream command;
  command << "addr2line " << options << " -e '" << library().dli_fname << "' " << std::hex
          << offset_in_library(code);
  std::string text;
  if (FILE* pipe = popen(command.str().c_str(), "r")) {
    for (char line[4096]; std::fgets(line, sizeof line, pipe);) {
      line[std::strcspn(line, "\n")] = 0;
      if (!std::strstr(line, "simt/emulator/") && line[0] != '?') text += std::string("\n  ") + line;
    }
    pclose(pipe);
  }
  return text;
}

void check_stream(cudaStream_t stream) {
  if (stream != kStream) fault("work on another stream than the current one");
}

void check_limits(const cudaLaunchConfig_t& config, const void* kernel, size_t threads) {
  const dim3 &grid = config.gridDim, &block = config.blockDim;
  if (!grid.x || !grid.y || !grid.z || grid.x > 0x7fffffff || grid.y > 0xffff || grid.z > 0xffff) {
    fault("launch limit: a grid of (%u, %u, %u)", grid.x, grid.y, grid.z);
  }
  if (!threads || threads > kMaxThreads || block.z > 64) {
    fault("launch limit: a block of (%u, %u, %u)", block.x, block.y, block.z);
  }
  const size_t allowed = allowed_shared.try_emplace({current.ordinal, kernel}, kDefaultShared).first->second;
  if (config.dynamicSmemBytes > allowed) {
    fault("launch limit: %zu bytes of shared memory, where the kernel may use %zu", config.dynamicSmemBytes,
          allowed);
  }
}

void run_both_ways(const cudaLaunchConfig_t& config, void (*body)(const void*), const void* closure,
                   size_t closure_bytes) {
  std::vector<std::pair<char*, std::vector<char>>> copies;
  for (const Extent& extent : extents()) {
    if (extent.writable)
      copies.emplace_back(extent.data, std::vector(extent.data, extent.data + extent.bytes));
  }
  begin_launch(config.dynamicSmemBytes, closure, closure_bytes, /*find_races=*/true);
  run_grid(config, body, closure, /*reversed=*/false);
  for (auto& [data, copy] : copies) std::swap_ranges(copy.begin(), copy.end(), data);
  begin_launch(config.dynamicSmemBytes, closure, closure_bytes, /*find_races=*/false);
  run_grid(config, body, closure, /*reversed=*/true);
  if (used_global_atomics()) return;
  for (auto& [data, copy] : copies) {
    if (!std::memcmp(copy.data(), data, copy.size())) continue;
    fault("race: byte %td of an output of %zu depends on the order of threads or blocks",
          std::mismatch(copy.begin(), copy.end(), data).second - data, copy.size());
  }
}

}  // namespace

const Device& device() { return current; }

void allow_shared(const void* kernel, int bytes) {
  if (bytes < 0 || bytes > current.shared_bytes) {
    fault("launch limit: %d bytes of shared memory, where the device has %d", bytes, current.shared_bytes);
  }
  const std::lock_guard lock(mutex);
  allowed_shared[{current.ordinal, kernel}] = bytes;
}

void fill(void* data, int byte, size_t bytes, cudaStream_t stream) {
  check_stream(stream);
  if (bytes) check_global(data, bytes, true);
  std::memset(data, byte, bytes);
}

void launch(const cudaLaunchConfig_t& config, const void* kernel, void (*body)(const void*),
            const void* closure, size_t closure_bytes) {
  const std::lock_guard lock(mutex);
  const size_t threads = size_t{config.blockDim.x} * config.blockDim.y * config.blockDim.z;
  try {
    check_stream(config.stream);
    check_limits(config, kernel, threads);
    run_both_ways(config, body, closure, closure_bytes);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(error.what() + ("\nof the kernel" + describe(kernel, "-Cfps")));
  }
  Usage& usage = launched[kernel];
  usage = {std::max(usage.threads, threads), std::max(usage.shared_bytes, config.dynamicSmemBytes)};
}

std::string describe_stack() {
  void* frames[6];
  const int count = backtrace(frames, std::size(frames));
  for (int i = 0; i < count; ++i) {
    const std::string lines = describe(static_cast<char*>(frames[i]) - 1, "-i");
    if (!lines.empty()) return lines;
  }
  return "";
}

SIMT_EXPORT void simt_set_device(int ordinal, int capability, int shared_bytes, int multiprocessors) {
  current = {ordinal, capability, std::min(shared_bytes, kMaxShared), multiprocessors};
}

// For kernels that run without the bindings.
SIMT_EXPORT cudaStream_t simt_stream() { return kStream; }
SIMT_EXPORT void simt_forget_memory() { extents().clear(); }
SIMT_EXPORT void simt_add_memory(char* data, size_t bytes, size_t stride, size_t run, bool writable) {
  extents().push_back({nullptr, data, bytes, stride, run, writable});
}

// Reports each kernel that has run, by its offset in the library.
SIMT_EXPORT void simt_launches(void (*report)(size_t offset, size_t threads, size_t shared_bytes)) {
  for (const auto& [kernel, usage] : launched)
    report(offset_in_library(kernel), usage.threads, usage.shared_bytes);
}

}  // namespace simt
