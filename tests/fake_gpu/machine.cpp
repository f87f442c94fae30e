// Devices, their memory and their streams. Work is put off until something waits for it, so a missing wait shows.
#include "machine.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include <functional>
#include <map>
#include <vector>

using Work = std::function<int()>;
struct Graph { std::vector<Work> works; bool is_spoilt; };
struct Stream { int device; bool is_blocking; Graph *capture; };
struct Event { int device; Stream *stream; bool is_done; double milliseconds; };

namespace {
constexpr size_t GIB = size_t(1) << 30, PAGE = 4096, GAP = 1 << 20, ALIGNMENT = 256;
const Model MODELS[] = {
    {"h100", "Fake H100", nullptr, 90, 4, 227 << 10, 80 * GIB},
    {"a100", "Fake A100", nullptr, 80, 3, 163 << 10, 40 * GIB},
    {"t4", "Fake T4", nullptr, 75, 2, 64 << 10, 16 * GIB},
    {"mi300x", "Fake MI300X", "gfx942:sramecc+:xnack-", 0x4c, 4, 64 << 10, 192 * GIB},
    {"mi250", "Fake MI250", "gfx90a:sramecc+:xnack-", 0x3f, 2, 64 << 10, 64 * GIB},
};

struct Device { const Model *model; int serial; Stream legacy; int lasting_error; size_t used; double milliseconds; };
struct Allocation { size_t bytes; int device; char *pages; size_t mapped; };
struct Pending { Stream *stream; Work work; };

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
Device devices[8];
int count;
bool is_forked;
thread_local int capture_mode;
// Never destroyed: a program may still free its arrays while it exits.
auto &allocations = *new std::map<uintptr_t, Allocation>;
auto &pending = *new std::vector<Pending>;
auto &capturing = *new std::vector<Stream *>;

void protect(uintptr_t address, int access) {
    Allocation &found = (--allocations.upper_bound(address))->second;
    if (found.pages) mprotect(found.pages, found.mapped, access);
}

// The host can touch device memory only while this lives.
struct Opened {
    std::vector<uintptr_t> addresses;
    Opened(std::vector<uintptr_t> given) : addresses(given) {
        for (uintptr_t each : addresses) protect(each, PROT_READ | PROT_WRITE);
    }
    ~Opened() {
        for (uintptr_t each : addresses) protect(each, PROT_NONE);
    }
};

// 0, 1 and 2 are the names of the default streams.
Stream *stream_of(void *handle) { return uintptr_t(handle) <= 2 ? &devices[current_device()].legacy : (Stream *)handle; }

int spoil_captures(int status, bool only_blocking = false) {
    bool any = false;
    for (Stream *each : capturing)
        if (each->is_blocking || !only_blocking) any = each->capture->is_spoilt = true;
    return any ? status : OK;
}

double now() {
    timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

// Runs the work of one stream and of those that it is ordered with, or with none all of the device's.
int drain(int index, Stream *stream) {
    Device &device = devices[index];
    std::vector<Pending> all;
    all.swap(pending);
    for (Pending &each : all) {
        bool is_ordered = !stream || each.stream == stream || (stream->is_blocking && each.stream->is_blocking);
        if (each.stream->device != index || !is_ordered) pending.push_back(each);
        else if (!device.lasting_error) device.lasting_error = each.work();
    }
    if (IS_AMD && device.lasting_error) {  // as ROCm does
        fputs("Memory access fault by GPU\n", stderr);
        abort();
    }
    return device.lasting_error;
}

int enqueue(void *handle, Work work) {
    Stream *stream = stream_of(handle);
    if (stream->device != current_device()) return INVALID_HANDLE;
    if (uintptr_t(handle) <= 1) TRY(spoil_captures(CAPTURE_IMPLICIT, true));
    if (stream->capture) return stream->capture->works.push_back(work), OK;
    if (work) pending.push_back({stream, work});
    return OK;
}

int run_kernel(Function *function, dim3 grid, dim3 block, unsigned shared, const std::vector<char> &arguments) {
    Entry *entry = function->entry;
    std::vector<uintptr_t> given;
    for (int at = 0; at < entry->count; at++) {
        uintptr_t address = entry->is_pointer[at] ? *(const uintptr_t *)&arguments[entry->offsets[at]] : 0;
        if (address && device_of(address, 0) != function->device) return ILLEGAL_ADDRESS;
        if (address) given.push_back(address);
    }
    Opened opened(given);
    double start = now();
    int status = run_grid(entry, grid, block, shared, arguments.data());
    devices[function->device].milliseconds += now() - start;
    return status;
}

int read_arguments(std::vector<char> &arguments, const Entry &entry, void **pointers, void **extra) {
    arguments.resize(entry.bytes);
    if (entry.count && !pointers == !extra) return INVALID_VALUE;
    for (int at = 0; pointers && at < entry.count; at++) memcpy(&arguments[entry.offsets[at]], pointers[at], entry.sizes[at]);
    if (!extra) return OK;
    if (extra[0] != (void *)1 || extra[2] != (void *)2 || extra[4] != (void *)(IS_AMD ? 3L : 0L)) return INVALID_VALUE;
    if (*(size_t *)extra[3] != size_t(entry.bytes)) return LAUNCH_OUT_OF_RESOURCES;
    memcpy(arguments.data(), extra[1], entry.bytes);
    return OK;
}
}  // namespace

Entered::Entered(bool needs_context) {
    pthread_mutex_lock(&lock);
    status = IS_AMD ? initialise() : !count || is_forked ? NOT_INITIALIZED : OK;
    if (!status && needs_context) status = current_device() < 0 ? INVALID_CONTEXT : devices[current_device()].lasting_error;
}

Entered::~Entered() { pthread_mutex_unlock(&lock); }

// A card's UUID is "fake", its model's place in MODELS, and its own among the cards of that model.
int uuid_of(char *bytes, int device) {
    memcpy(memset(bytes, 0, 16), "fake", 4);
    return bytes[4] = devices[device].model - MODELS, bytes[5] = devices[device].serial, OK;
}

// An entry of the mask is an index, or for CUDA a UUID. As in the real drivers, a bad one ends the list.
static void apply_mask(const char *mask) {
    Device all[8];
    int total = count, model, serial;
    char entries[512];
    memcpy(all, devices, sizeof all), count = 0;
    snprintf(entries, sizeof entries, "%s", mask);
    for (char *rest, *entry = strtok_r(entries, ",", &rest); entry; entry = strtok_r(0, ",", &rest)) {
        if (!IS_AMD && sscanf(entry, "GPU-66616b65-%2x%2x-", &model, &serial) == 2) devices[count++] = {MODELS + model, serial};
        else if (*entry >= '0' && *entry < '0' + total) devices[count++] = all[*entry - '0'];
        else break;
    }
}

int initialise() {
    if (count) return is_forked ? NOT_INITIALIZED : OK;
    char keys[256];
    int serials[sizeof MODELS / sizeof *MODELS] = {};
    snprintf(keys, sizeof keys, "%s", getenv("FAKE_GPUS") ?: "");
    for (char *rest, *key = strtok_r(keys, ",", &rest); key; key = strtok_r(0, ",", &rest))
        for (const Model &model : MODELS)
            if (!strcmp(key, model.key) && bool(model.gfx) == IS_AMD) devices[count++] = {&model, serials[&model - MODELS]++};
    if (const char *mask = getenv(IS_AMD ? "HIP_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES")) apply_mask(mask);
    for (int at = 0; at < count; at++) devices[at].legacy = {at, true};
    if (count) pthread_atfork(0, 0, [] { is_forked = true, lock = PTHREAD_MUTEX_INITIALIZER; });
    return count ? OK : NO_DEVICE;
}

int device_count() { return count; }

const Model *model_of(int device) { return device >= 0 && device < count ? devices[device].model : nullptr; }

const char *name_of(int status) {
    switch (status) {
#define NAMED(name) case name: return IS_AMD ? "hipError_" #name : "CUDA_ERROR_" #name;
        NAMED(INVALID_VALUE) NAMED(OUT_OF_MEMORY) NAMED(NOT_INITIALIZED) NAMED(NO_DEVICE) NAMED(INVALID_DEVICE)
        NAMED(INVALID_IMAGE) NAMED(INVALID_CONTEXT) NAMED(NO_BINARY_FOR_GPU) NAMED(INVALID_HANDLE) NAMED(NOT_FOUND)
        NAMED(NOT_READY) NAMED(ILLEGAL_ADDRESS) NAMED(LAUNCH_OUT_OF_RESOURCES) NAMED(LAUNCH_FAILED)
        NAMED(CAPTURE_UNSUPPORTED) NAMED(CAPTURE_INVALIDATED) NAMED(CAPTURE_IMPLICIT)
    }
    return "unknown";
}

void note(const char *format, ...) {
    const char *path = getenv("FAKE_GPU_LOG");
    FILE *log = path ? fopen(path, "a") : nullptr;
    if (!log) return;
    va_list values;
    va_start(values, format);
    vfprintf(log, format, values);
    va_end(values);
    fprintf(log, " device=%d\n", current_device());
    fclose(log);
}

// It lies at the end of its pages, before a gap, so that a kernel which runs far past it faults.
int allocate(uintptr_t *address, size_t bytes) {
    TRY(refuse_in_capture());
    if (!bytes) return IS_AMD ? *address = 0 : INVALID_VALUE;
    Device &device = devices[current_device()];
    const char *limit = getenv("FAKE_GPU_FREE");
    if (device.used + bytes > (limit ? atol(limit) : device.model->memory)) return OUT_OF_MEMORY;
    size_t mapped = (bytes + PAGE - 1) / PAGE * PAGE;
    char *pages = (char *)mmap(0, mapped + GAP, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) return OUT_OF_MEMORY;
    *address = uintptr_t(pages + mapped - bytes) / ALIGNMENT * ALIGNMENT;
    allocations[*address] = {bytes, current_device(), pages, mapped};
    device.used += bytes;
    Opened opened({*address});
    memset((void *)*address, 0xa5, bytes < GAP ? bytes : GAP);  // New memory is not zero.
    note("allocate bytes=%zu", bytes);
    return OK;
}

void adopt(uintptr_t address, size_t bytes, int device) { allocations[address] = {bytes, device}; }

int release(uintptr_t address) {
    TRY(spoil_captures(CAPTURE_UNSUPPORTED));
    auto found = allocations.find(address);
    if (found == allocations.end() || !found->second.pages) return INVALID_VALUE;
    Allocation gone = found->second;
    TRY(drain(gone.device, nullptr));
    munmap(gone.pages, gone.mapped + GAP);
    devices[gone.device].used -= gone.bytes;
    allocations.erase(found);
    note("free bytes=%zu", gone.bytes);
    return OK;
}

int device_of(uintptr_t address, size_t bytes) {
    auto found = allocations.upper_bound(address);
    if (found-- == allocations.begin()) return -1;
    return address + bytes <= found->first + found->second.bytes ? found->second.device : -1;
}

int upload(uintptr_t to, const void *from, size_t bytes, void *stream) {
    if (!bytes) return OK;
    if (device_of(to, bytes) < 0) return INVALID_VALUE;
    note("upload bytes=%zu", bytes);
    // A graph reads the host's memory each time that it runs. Otherwise it is staged at once.
    std::vector<char> staged((const char *)from, (const char *)from + bytes);
    bool is_late = stream_of(stream)->capture;
    return enqueue(stream, [=] { return Opened({to}), memcpy((void *)to, is_late ? from : staged.data(), bytes), OK; });
}

int download(void *to, uintptr_t from, size_t bytes, void *stream) {
    if (!bytes) return OK;
    if (device_of(from, bytes) < 0) return INVALID_VALUE;
    note("download bytes=%zu", bytes);
    return enqueue(stream, [=] { return Opened({from}), memcpy(to, (void *)from, bytes), OK; });
}

int copy(uintptr_t to, uintptr_t from, size_t bytes, void *stream) {
    if (!bytes) return OK;
    if (device_of(to, bytes) < 0 || device_of(from, bytes) < 0) return INVALID_VALUE;
    note("copy bytes=%zu", bytes);
    return enqueue(stream, [=] { return Opened({to, from}), memmove((void *)to, (void *)from, bytes), OK; });
}

int fill(uintptr_t to, unsigned char value, size_t bytes, void *stream) {
    if (!bytes) return OK;
    if (device_of(to, bytes) < 0) return INVALID_VALUE;
    note("fill bytes=%zu", bytes);
    return enqueue(stream, [=] {
        Opened opened({to});
        // Whole pages of zeros cost nothing, which matters where a cache is as large as AMD's.
        return !value && (to | bytes) % PAGE == 0 ? madvise((void *)to, bytes, MADV_DONTNEED) : (memset((void *)to, value, bytes), 0);
    });
}

int launch(Function *function, dim3 grid, dim3 block, unsigned shared, void *stream, void **pointers, void **extra) {
    if (function->device != current_device()) return INVALID_HANDLE;
    size_t threads = size_t(block.x) * block.y * block.z;
    if (!threads || threads > size_t(function->most_threads) || (!IS_AMD && block.z > 64)) return INVALID_VALUE;
    if (!grid.x || !grid.y || !grid.z || grid.x >> 31 || grid.y > 65535u + IS_AMD || grid.z > 65535u + IS_AMD) return INVALID_VALUE;
    if (IS_AMD && (size_t(grid.x) * block.x | size_t(grid.y) * block.y | size_t(grid.z) * block.z) >> 32) return INVALID_VALUE;
    if (shared > unsigned(function->most_dynamic_shared)) return INVALID_VALUE;
    note("launch blocks=%u threads=%zu shared=%u stream=%zu", grid.x * grid.y * grid.z, threads, shared, size_t(stream));
    if (!function->entry) return enqueue(stream, stream_of(stream)->capture ? Work([] { return OK; }) : nullptr);
    std::vector<char> arguments;
    TRY(read_arguments(arguments, *function->entry, pointers, extra));
    return enqueue(stream, [=] { return run_kernel(function, grid, block, shared, arguments); });
}

int create_stream(void **stream, unsigned flags) { return *stream = new Stream{current_device(), !(flags & 1)}, OK; }

int synchronise_device() {
    TRY(spoil_captures(CAPTURE_UNSUPPORTED));
    note("wait for all");
    return drain(current_device(), nullptr);
}

int synchronise_stream(void *handle) {
    Stream *stream = stream_of(handle);
    if (stream->capture) return spoil_captures(CAPTURE_UNSUPPORTED);
    if (uintptr_t(handle) <= 1) TRY(spoil_captures(CAPTURE_IMPLICIT, true));
    note("wait");
    return drain(stream->device, stream);
}

int is_capturing(void *handle, int *state) {
    for (Stream *each : capturing)
        if (each->is_blocking && uintptr_t(handle) <= 1) return CAPTURE_IMPLICIT;
    Graph *graph = stream_of(handle)->capture;
    return *state = !graph ? 0 : graph->is_spoilt ? 2 : 1, OK;
}

int exchange_capture_mode(int *mode) { return std::swap(*mode, capture_mode), OK; }

int refuse_in_capture() { return capture_mode == 2 /* relaxed */ ? OK : spoil_captures(CAPTURE_UNSUPPORTED); }

int begin_capture(void *handle) {
    if (uintptr_t(handle) <= 1) return CAPTURE_UNSUPPORTED;
    capturing.push_back(stream_of(handle));
    return capturing.back()->capture = new Graph{}, OK;
}

int end_capture(void *handle, Graph **graph) {
    *graph = stream_of(handle)->capture;
    stream_of(handle)->capture = nullptr;
    capturing.clear();
    return (*graph)->is_spoilt ? CAPTURE_INVALIDATED : OK;
}

int launch_graph(Graph *graph, void *stream) {
    for (Work &work : graph->works) TRY(enqueue(stream, work));
    return OK;
}

int create_event(Event **event) { return *event = new Event{current_device()}, OK; }

// A device's clock runs only while kernels do, and a little for each event, so other processes disturb it little.
int record(Event *event, void *stream) {
    if (event->device != current_device()) return INVALID_HANDLE;
    event->stream = stream_of(stream), event->is_done = false;
    note("record");
    return enqueue(stream, [=] {
        return event->milliseconds = devices[event->device].milliseconds += 0.002, event->is_done = true, OK;
    });
}

int elapsed(float *milliseconds, Event *start, Event *end) {
    if (!start->stream || !end->stream) return INVALID_HANDLE;
    *milliseconds = end->milliseconds - start->milliseconds;
    return start->is_done && end->is_done ? OK : NOT_READY;
}
