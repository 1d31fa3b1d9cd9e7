#include "launch.h"

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "driver.h"

namespace graphpdl {
namespace {

bool flag_from_environment() {
  const char* value = std::getenv("GRAPHPDL_PDL");
  return value && std::string_view(value) == "1";
}

std::atomic<bool> pdl_flag{flag_from_environment()};

std::vector<CUlaunchAttribute> attributes_of(const Launch& request) {
  std::vector<CUlaunchAttribute> attributes;
  const auto add = [&](CUlaunchAttributeID id) -> CUlaunchAttributeValue& {
    attributes.emplace_back().id = id;
    return attributes.back().value;
  };
  if (const auto& size = request.cluster)
    add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {(*size)[0], (*size)[1], (*size)[2]};
  if (request.cooperative) add(CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative = 1;
  if (request.may_start_early && get_pdl())
    add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
        .programmaticStreamSerializationAllowed = 1;
  return attributes;
}

void enqueue(const Launch& request, CUstream stream) {
  std::vector<CUlaunchAttribute> attributes = attributes_of(request);
  std::vector<void*> parameters;
  parameters.reserve(request.arguments.size());
  for (const std::string& bytes : request.arguments)
    parameters.push_back(const_cast<char*>(bytes.data()));
  const CUlaunchConfig config{request.grid[0],      request.grid[1],
                              request.grid[2],      request.block[0],
                              request.block[1],     request.block[2],
                              request.shared_bytes, stream,
                              attributes.data(),    static_cast<unsigned>(attributes.size())};
  GRAPHPDL_CALL(cuLaunchKernelEx, &config, request.function, parameters.data(), nullptr);
}

void point_at(uintptr_t address, std::string& bytes, bool is_tensor_map) {
  if (bytes.size() != (is_tensor_map ? sizeof(CUtensorMap) : sizeof address))
    throw std::invalid_argument("a slot's parameter is neither a pointer nor a tensor map");
  if (!is_tensor_map) {
    std::memcpy(bytes.data(), &address, sizeof address);
    return;
  }
  CUtensorMap map;  // The driver wants it aligned, which a string is not.
  std::memcpy(&map, bytes.data(), sizeof map);
  GRAPHPDL_CALL(cuTensorMapReplaceAddress, &map, reinterpret_cast<void*>(address));
  std::memcpy(bytes.data(), &map, sizeof map);
}

// Right after a captured launch, the stream depends on that launch's node alone.
CUgraphNode newest_node(CUstream stream) {
  CUstreamCaptureStatus status;
  const CUgraphNode* nodes = nullptr;
  const CUgraphEdgeData* edges = nullptr;
  size_t count = 0;
  GRAPHPDL_CALL(cuStreamGetCaptureInfo, stream, &status, nullptr, nullptr, &nodes, &edges, &count);
  return status == CU_STREAM_CAPTURE_STATUS_ACTIVE && count == 1 ? nodes[0] : nullptr;
}

}  // namespace

bool exchange_pdl(bool enabled) { return pdl_flag.exchange(enabled); }

bool get_pdl() { return pdl_flag.load(); }

unsigned sm_limit(CUstream stream) {
  CUgreenCtx green = nullptr;
  // It fails for the default stream in a thread that has no context yet, and so no green one.
  if (GRAPHPDL_DRIVER(cuStreamGetGreenCtx)(stream, &green) != CUDA_SUCCESS || !green) return 0;
  CUdevResource resource{};
  GRAPHPDL_CALL(cuGreenCtxGetDevResource, green, &resource, CU_DEV_RESOURCE_TYPE_SM);
  return resource.sm.smCount;
}

CUgraphNode launch(const Launch& request, CUstream stream) {
  const ContextScope scope(request.context);
  enqueue(request, stream);
  return newest_node(stream);
}

void relaunch(Launch request, CUstream stream, const std::vector<uintptr_t>& addresses) {
  const ContextScope scope(request.context);
  for (const Slot& slot : request.slots)
    point_at(addresses.at(slot.address), request.arguments.at(slot.parameter), slot.is_tensor_map);
  enqueue(request, stream);
}

}  // namespace graphpdl
