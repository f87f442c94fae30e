// libamdhip64.so. It is built against AMD's header, so each function and attribute has its true name and number.
#define __HIP_PLATFORM_AMD__
#define dim3 hip_dim3
#include <hip/hip_runtime_api.h>
#undef dim3
#include <stdio.h>

#include "machine.h"

const bool IS_AMD = true;

static thread_local int chosen;
int current_device() { return chosen; }

#define ANYWHERE(work) { Entered entered; return hipError_t(entered.status ?: (work)); }
#define OF_DEVICE(work) ANYWHERE(model_of(device) ? (work) : INVALID_DEVICE)

static int attribute_of(int *value, hipDeviceAttribute_t attribute, const Model &model) {
    switch (attribute) {
    case hipDeviceAttributeMaxThreadsPerBlock:
    case hipDeviceAttributeMaxBlockDimX:
    case hipDeviceAttributeMaxBlockDimY:
    case hipDeviceAttributeMaxBlockDimZ: return *value = MOST_THREADS, OK;
    case hipDeviceAttributeMaxGridDimX: return *value = 0x7fffffff, OK;
    case hipDeviceAttributeMaxGridDimY:
    case hipDeviceAttributeMaxGridDimZ: return *value = 65536, OK;
    case hipDeviceAttributeMaxSharedMemoryPerBlock: return *value = model.most_shared, OK;
    case hipDeviceAttributeMultiprocessorCount: return *value = model.units, OK;
    case hipDeviceAttributeL2CacheSize: return *value = CACHE_BYTES, OK;
    default: return INVALID_VALUE;
    }
}

static int attribute_of(int *value, hipFunction_attribute attribute, const Function &function) {
    switch (attribute) {
    case HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return *value = function.most_threads, OK;
    case HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: return *value = function.static_shared, OK;
    default: return INVALID_VALUE;
    }
}

static int describe(hipDeviceProp_t *properties, const Model &model) {
    *properties = {};
    snprintf(properties->name, sizeof properties->name, "%s", model.name);
    snprintf(properties->gcnArchName, sizeof properties->gcnArchName, "%s", model.gfx);
    return OK;
}

hipError_t hipInit(unsigned) ANYWHERE(OK)
hipError_t hipRuntimeGetVersion(int *version) { return *version = HIP_VERSION, hipSuccess; }
const char *hipGetErrorName(hipError_t status) { return name_of(status); }
hipError_t hipGetLastError() { return hipSuccess; }

hipError_t hipGetDeviceCount(int *count) ANYWHERE((*count = device_count(), OK))
hipError_t hipGetDevice(int *device) ANYWHERE((*device = chosen, OK))
hipError_t hipSetDevice(int device) OF_DEVICE((chosen = device, OK))
hipError_t hipDeviceGetName(char *name, int room, hipDevice_t device) OF_DEVICE((snprintf(name, room, "%s", model_of(device)->name), OK))
hipError_t hipDeviceGetUuid(hipUUID *uuid, hipDevice_t device) OF_DEVICE(uuid_of(uuid->bytes, device))
hipError_t hipDeviceTotalMem(size_t *bytes, hipDevice_t device) OF_DEVICE((*bytes = model_of(device)->memory, OK))
hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t which, int device) OF_DEVICE(attribute_of(value, which, *model_of(device)))
hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device) OF_DEVICE(describe(properties, *model_of(device)))
hipError_t hipDeviceSynchronize() ANYWHERE(synchronise_device())

hipError_t hipPointerGetAttribute(void *value, hipPointer_attribute which, hipDeviceptr_t address)
    ANYWHERE(which == HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL && (*(int *)value = device_of(uintptr_t(address), 1)) >= 0 ? OK : INVALID_VALUE)
hipError_t hipMalloc(void **address, size_t bytes) ANYWHERE(allocate((uintptr_t *)address, bytes))
hipError_t hipFree(void *address) ANYWHERE(release(uintptr_t(address)))
hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t to, const void *from, size_t bytes, hipStream_t stream) ANYWHERE(upload(uintptr_t(to), from, bytes, stream))
hipError_t hipMemcpyDtoHAsync(void *to, hipDeviceptr_t from, size_t bytes, hipStream_t stream) ANYWHERE(download(to, uintptr_t(from), bytes, stream))
hipError_t hipMemcpyDtoDAsync(hipDeviceptr_t to, hipDeviceptr_t from, size_t bytes, hipStream_t stream) ANYWHERE(copy(uintptr_t(to), uintptr_t(from), bytes, stream))
hipError_t hipMemsetD8Async(hipDeviceptr_t to, unsigned char value, size_t bytes, hipStream_t stream) ANYWHERE(fill(uintptr_t(to), value, bytes, stream))

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) ANYWHERE(create_stream((void **)stream, flags))
hipError_t hipStreamSynchronize(hipStream_t stream) ANYWHERE(synchronise_stream(stream))
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *state) ANYWHERE(is_capturing(stream, (int *)state))
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode) ANYWHERE(exchange_capture_mode((int *)mode))
hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode) ANYWHERE(begin_capture(stream))
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t *graph) ANYWHERE(end_capture(stream, (Graph **)graph))
hipError_t hipGraphLaunch(hipGraphExec_t graph, hipStream_t stream) ANYWHERE(launch_graph((Graph *)graph, stream))

hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned) ANYWHERE(create_event((Event **)event))
hipError_t hipEventDestroy(hipEvent_t) ANYWHERE(OK)
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) ANYWHERE(record((Event *)event, stream))
hipError_t hipEventElapsedTime(float *time, hipEvent_t start, hipEvent_t end) ANYWHERE(elapsed(time, (Event *)start, (Event *)end))

hipError_t hipModuleLoadData(hipModule_t *module, const void *image) ANYWHERE(load_module((Module **)module, image))
hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) ANYWHERE(function_of((Function **)function, (Module *)module, name))
hipError_t hipModuleGetGlobal(hipDeviceptr_t *address, size_t *bytes, hipModule_t module, const char *name) ANYWHERE(global_of((uintptr_t *)address, bytes, (Module *)module, name))
hipError_t hipFuncGetAttribute(int *value, hipFunction_attribute which, hipFunction_t function) ANYWHERE(attribute_of(value, which, *(Function *)function))

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                                 unsigned bz, unsigned shared, hipStream_t stream, void **pointers, void **extra)
    ANYWHERE(launch((Function *)function, {gx, gy, gz}, {bx, by, bz}, shared, stream, pointers, extra))
