// A "cuda" device for a CPU build of torch, in the host's memory. stand_in.py gives it its kernels.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>

extern "C" {
std::atomic<int64_t> bytes_in_use{0}, peak_bytes{0}, most_bytes{int64_t{1} << 33};
}

namespace {
const c10::Device GPU(c10::DeviceType::CUDA, 0);
const c10::DispatchKeySet KEYS(c10::DispatchKey::CUDA);

struct Block {
  void* data;
  int64_t size;
};

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t count) override {
    const auto size = static_cast<int64_t>(count);
    TORCH_CHECK_WITH(OutOfMemoryError, bytes_in_use + size <= most_bytes, "CUDA out of memory");
    peak_bytes = std::max(peak_bytes.load(), bytes_in_use += size);
    auto* block = new Block{c10::alloc_cpu(count), size};
    return {block->data, block, &release, GPU};
  }
  static void release(void* context) {
    auto* block = static_cast<Block*>(context);
    bytes_in_use -= block->size;
    c10::free_cpu(block->data);
    delete block;
  }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }
} allocator;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return GPU.type(); }
  c10::Device exchangeDevice(c10::Device) const override { return GPU; }
  c10::Device getDevice() const override { return GPU; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Stream getStream(c10::Device) const override { return c10::Stream(c10::Stream::DEFAULT, GPU); }
  c10::Stream getDefaultStream(c10::Device) const override { return getStream(GPU); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

at::Tensor empty(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, KEYS, dtype);
}

// The same memory, as a tensor of the CPU.
at::Tensor on_host(const at::Tensor& x) {
  c10::DataPtr data(x.storage().mutable_data(), c10::Device(c10::kCPU));
  c10::Storage storage(c10::Storage::use_byte_size_t(), x.storage().nbytes(), std::move(data));
  auto view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), x.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(x.sizes(), x.strides(), x.storage_offset());
  view._set_conj(x.is_conj());
  view._set_neg(x.is_neg());
  return view;
}

TORCH_LIBRARY(stand_in, library) {
  c10::SetAllocator(GPU.type(), &allocator);
  library.def("empty", &empty);
  library.def("on_host", &on_host);
}
}  // namespace

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at
