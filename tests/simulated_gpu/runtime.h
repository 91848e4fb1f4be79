// What torch asks of a CUDA runtime: memory, pinning, the current device, streams and events.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>

#include <atomic>
#include <cstring>

#include "ordering.h"

namespace simulated {
using namespace c10;

inline int device_count = 1;
inline bool started = false, badly_forked = false;
inline thread_local int stream_now = 0;
inline thread_local DeviceIndex device_now = 0;

inline void start() {
  TORCH_CHECK(!badly_forked, "Cannot re-initialize CUDA in forked subprocess.");
  started = true;
}

// An asynchronous copy to the host lands only once something that is ordered after it could look.
struct Delivery {
  Operation copy;
  at::Tensor target, values;
};

struct Host {
  std::mutex lock;
  std::map<const char*, size_t> pinned;
  std::vector<Delivery> deliveries;
};
inline Host& host = *new Host;

inline void deliver(const Clock& seen) {
  std::vector<Delivery> due, later;
  {
    std::lock_guard hold(host.lock);
    for (auto& one : host.deliveries) (one.copy.time <= seen[one.copy.stream] ? due : later).push_back(std::move(one));
    host.deliveries.swap(later);
  }
  for (auto& one : due) std::memcpy(one.target.data_ptr(), one.values.data_ptr(), one.values.nbytes());
}

inline void wait_for(const Clock& until, const std::string& why) {
  ordering.host_waits(until), deliver(until);
  if (reporter.wait) reporter.wait(why.c_str());
}

inline bool is_pinned(const void* data) {
  std::lock_guard hold(host.lock);
  auto after = host.pinned.upper_bound(static_cast<const char*>(data));
  return after != host.pinned.begin() && data < std::prev(after)->first + std::prev(after)->second;
}

// Device memory is made by CPU kernels, so this serves the host too.
struct Memory : Allocator {
  explicit Memory(bool pins) : pins(pins) {}
  static void release(void* data) {
    ordering.free(data);
    {
      std::lock_guard hold(host.lock);
      host.pinned.erase(static_cast<char*>(data));
    }
    std::free(data);
  }
  DataPtr allocate(size_t bytes) override {
    void* data = bytes ? std::aligned_alloc(64, (bytes + 63) / 64 * 64) : nullptr;
    TORCH_CHECK(data || !bytes, "out of memory");
    if (pins && data) {
      std::lock_guard hold(host.lock);
      host.pinned[static_cast<char*>(data)] = bytes;
    }
    return {data, data, release, Device(kCPU)};
  }
  DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
  bool pins;
};
inline auto *memory = new Memory(false), *pinned_memory = new Memory(true);

// An event is the clock of the stream that it was recorded on.
struct Guard : impl::DeviceGuardImplInterface {
  static Stream stream(Device device, int id) {
    return Stream(Stream::UNSAFE, Device(kCUDA, device.has_index() ? device.index() : device_now), id);
  }
  static Clock& clock(void* event) { return *static_cast<Clock*>(event); }

  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return Device(kCUDA, device_now); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) device_now = device.index();
  }
  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return stream(device, stream_now); }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<unsigned> made = 0;
    return stream(device, 1 + made++ % (NCCL_STREAM - 1));
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(stream_now, next.id()));
  }
  bool queryStream(const Stream& on) const override { return ordering.host_has_seen(ordering.position(on.id())); }
  void synchronizeStream(const Stream& on) const override { wait_for(ordering.position(on.id()), "a stream"); }
  void synchronizeDevice(DeviceIndex) const override { wait_for(ordering.everything(), "the device"); }
  void recordDataPtrOnStream(const DataPtr& data, const Stream& on) const override {
    ordering.record_stream(data.get(), on.id());
  }

  void record(void** event, const Stream& on, DeviceIndex, EventFlag) const override {
    if (!*event) *event = new Clock;
    clock(*event) = ordering.position(on.id());
  }
  void block(void* event, const Stream& on) const override {
    if (event) ordering.stream_waits(on.id(), clock(event));
  }
  bool queryEvent(void* event) const override { return !event || ordering.host_has_seen(clock(event)); }
  void synchronizeEvent(void* event) const override {
    if (event) wait_for(clock(event), "an event");
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 1; }
};
inline auto* guard = new Guard;

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  Allocator* getPinnedMemoryAllocator() const override { return pinned_memory; }
  at::Generator getNewGenerator(DeviceIndex) const override { return at::detail::createCPUGenerator(); }
  int getNumGPUs() const override { return device_count; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex current_device() const override { return device_now; }
  DeviceIndex getCurrentDevice() const override { return device_now; }
};

}  // namespace simulated
