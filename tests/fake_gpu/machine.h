// What the fake CUDA driver and the fake HIP runtime share. The two number their errors alike.
#pragma once
#include <cstddef>
#include <cstdint>

#include "threads.h"

enum Status {
    OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101,
    INVALID_IMAGE = 200, INVALID_CONTEXT = 201, NO_BINARY_FOR_GPU = 209, INVALID_HANDLE = 400, NOT_FOUND = 500,
    NOT_READY = 600, ILLEGAL_ADDRESS = 700, LAUNCH_OUT_OF_RESOURCES = 701, LAUNCH_FAILED = 719,
    CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901, CAPTURE_IMPLICIT = 906,
};
#define TRY(call) do { if (int status_ = (call)) return status_; } while (0)

struct Model {
    const char *key, *name, *gfx;
    int machine;  // The compute capability, or the number by which an AMD code object names its processor.
    int units, most_shared;
    size_t memory;
};
enum { MOST_THREADS = 1024, PLAIN_SHARED = 48 << 10, CACHE_BYTES = 128 << 10 };

struct Function {
    char name[512];
    int device, static_shared, most_threads, most_dynamic_shared;
    int argument_bytes;  // -1 where the binary does not say.
    Entry *entry;  // Null if the binary has no recipe. Its launches are then checked, and do nothing.
    struct Module *module;
};
struct Global { char name[512]; size_t bytes; };
struct Module {
    int device, function_count, global_count;
    Function functions[16];
    Global globals[32];
    void *library;
};
struct Stream;
struct Event;
struct Graph;

// From cuda.cpp or hip.cpp.
extern const bool IS_AMD;
int current_device();  // -1 without a context

// Holds the one lock. `status` is the error that the state of the process or the context gives to every call.
struct Entered {
    int status;
    explicit Entered(bool needs_context = true);
    ~Entered();
};

int initialise();
int device_count();
int uuid_of(char *bytes, int device);
const Model *model_of(int device);
const char *name_of(int status);
void note(const char *format, ...);

int allocate(uintptr_t *address, size_t bytes);
int release(uintptr_t address);
int device_of(uintptr_t address, size_t bytes);  // -1 unless it is all inside one allocation
int upload(uintptr_t to, const void *from, size_t bytes, void *stream);
int download(void *to, uintptr_t from, size_t bytes, void *stream);
int copy(uintptr_t to, uintptr_t from, size_t bytes, void *stream);
int fill(uintptr_t to, unsigned char value, size_t bytes, void *stream);

int create_stream(void **stream, unsigned flags);
int synchronise_device();
int synchronise_stream(void *stream);
int is_capturing(void *stream, int *state);
int exchange_capture_mode(int *mode);
int refuse_in_capture();
int begin_capture(void *stream);
int end_capture(void *stream, Graph **graph);
int launch_graph(Graph *graph, void *stream);

int create_event(Event **event);
int record(Event *event, void *stream);
int elapsed(float *milliseconds, Event *start, Event *end);

int load_module(Module **module, const void *image);
int function_of(Function **function, Module *module, const char *name);
int global_of(uintptr_t *address, size_t *bytes, Module *module, const char *name);
void adopt(uintptr_t address, size_t bytes, int device);
int launch(Function *function, dim3 grid, dim3 block, unsigned shared, void *stream, void **pointers, void **extra);
int run_grid(Entry *entry, dim3 grid, dim3 block, unsigned shared, const char *arguments);
