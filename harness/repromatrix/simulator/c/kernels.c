/* Kernels. A launch checks its shape, and that the kernel's own fatbin has code for the card. */
#include "simulator.h"

#include <search.h>
#include <stdlib.h>

/* ---- Fatbins, as predict/scan.py reads them too ---- */

typedef struct {
    uint32_t magic;
    uint16_t version, header_size;
    uint64_t entries_size;
} Fatbin;

typedef struct {
    uint16_t kind, unused_1;
    uint32_t header_size;
    uint64_t payload_size, unused_2;
    uint16_t minor, major; /* of the PTX */
    uint32_t capability;
    uint64_t unused_3, flags;
} Entry;

typedef struct {
    int magic, version;
    const Fatbin *fatbin;
} Wrapper;

enum { PTX = 1, MACHINE_CODE = 2 };
enum { ONE_CAPABILITY = 0x100000, ONE_FAMILY = 0x200000 }; /* as in sm_90a and sm_100f */

static bool suits(const Entry *entry, unsigned card) {
    if (entry->flags & ONE_CAPABILITY)
        return entry->capability == card;
    bool is_same_family = entry->capability / 10 == card / 10;
    bool suits_later_families = entry->kind == PTX && !(entry->flags & ONE_FAMILY);
    return entry->capability <= card && (is_same_family || suits_later_families);
}

/* Like the driver, take machine code before PTX, and of those the newest. */
static const Entry *choose_code(const Fatbin *fatbin, int card) {
    const Entry *best = NULL;
    const char *at = (const char *)fatbin + fatbin->header_size;
    const char *end = at + fatbin->entries_size;
    while (at < end) {
        const Entry *entry = (const Entry *)at;
        at += entry->header_size + entry->payload_size;
        if (!suits(entry, card))
            continue;
        if (entry->kind != PTX && entry->kind != MACHINE_CODE)
            not_covered("a kernel has a kind of code that is not known");
        bool is_newer = best && entry->kind == best->kind && entry->capability > best->capability;
        if (!best || entry->kind > best->kind || is_newer)
            best = entry;
    }
    return best;
}

int check_ptx(int version, const char *kernel) {
    if (version <= host()->newest_ptx)
        return SUCCESS;
    NOTE_ONCE("driver-mismatch", "the driver is too old for the PTX %d.%d of %s", version / 100,
              version % 100, kernel);
    return PTX_TOO_NEW;
}

/* ---- The kernels that each library registers as it loads ---- */

typedef struct {
    const void *function;
    const Fatbin *fatbin;
    const char *name;
} Kernel;

static void *kernels; /* a tree */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static int by_function(const void *first, const void *second) {
    const void *a = ((const Kernel *)first)->function, *b = ((const Kernel *)second)->function;
    return (a > b) - (a < b);
}

API Wrapper *__cudaRegisterFatBinary(Wrapper *wrapper) {
    redirect_old_torch();
    return wrapper;
}

API void __cudaRegisterFunction(Wrapper *wrapper, const void *function, char *unused, char *name) {
    Kernel *kernel = malloc(sizeof *kernel);
    *kernel = (Kernel){function, wrapper->fatbin, name};
    pthread_mutex_lock(&mutex);
    tsearch(kernel, &kernels, by_function);
    pthread_mutex_unlock(&mutex);
}

SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaRegisterManagedVar)
SUCCEEDS(__cudaRegisterSurface)
SUCCEEDS(__cudaRegisterTexture)
SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(__cudaUnregisterFatBinary)

/* Find the code that the current card would run for a kernel. */
static int load_kernel(const void *function, const Entry **code) {
    int error = use_current_card();
    if (error)
        return error;
    Kernel key = {.function = function};
    pthread_mutex_lock(&mutex);
    Kernel **node = tfind(&key, &kernels, by_function);
    const Kernel *kernel = node ? *node : NULL;
    pthread_mutex_unlock(&mutex);
    if (!kernel)
        not_covered("a kernel was registered with a runtime that the simulator cannot reach");

    *code = choose_code(kernel->fatbin, visible_card(current_device)->capability);
    if (!*code) {
        NOTE_ONCE("kernel-mismatch", "the card has no code for %s", kernel->name);
        return remember(NO_KERNEL_IMAGE);
    }
    if ((*code)->kind == MACHINE_CODE)
        return SUCCESS;
    NOTE_ONCE("jit", "%s", kernel->name);
    return remember(check_ptx((*code)->major * 100 + (*code)->minor, kernel->name));
}

/* ---- Launches ---- */

typedef struct {
    unsigned x, y, z;
} Dim;

typedef struct {
    Dim grid, block;
    size_t shared;
    void *stream;
} Configuration;

int run_kernel(void) {
    forget_uploads();
    count_launch();
    return SUCCESS;
}

static int check_shape(Dim grid, Dim block, size_t shared) {
    uint64_t threads = (uint64_t)block.x * block.y * block.z;
    bool is_empty = threads == 0 || grid.x == 0 || grid.y == 0 || grid.z == 0;
    bool is_grid_too_large = grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535;
    if (is_empty || is_grid_too_large || threads > 1024 || block.z > 64) {
        NOTE_ONCE("refused", "a launch of %u x %u x %u blocks of %u x %u x %u threads", grid.x,
                  grid.y, grid.z, block.x, block.y, block.z);
        return INVALID_CONFIGURATION;
    }
    if (shared > (size_t)visible_card(current_device)->shared_per_block) {
        NOTE_ONCE("refused", "a launch with %zu bytes of shared memory", shared);
        return INVALID_VALUE;
    }
    return SUCCESS;
}

API int cudaLaunchKernel(const void *function, Dim grid, Dim block, void **arguments,
                         size_t shared) {
    const Entry *code;
    int error = load_kernel(function, &code);
    if (error == SUCCESS)
        error = remember(check_shape(grid, block, shared));
    return error ? error : run_kernel();
}

API int cudaLaunchCooperativeKernel(const void *function, Dim grid, Dim block, void **arguments,
                                    size_t shared) {
    return cudaLaunchKernel(function, grid, block, arguments, shared);
}

API int cudaLaunchKernelExC(const Configuration *launch, const void *function) {
    return cudaLaunchKernel(function, launch->grid, launch->block, NULL, launch->shared);
}

/* CUDA 13 compiles `<<<...>>>` to these two. */
API int __cudaGetKernel(const void **kernel, const void *function) {
    *kernel = function;
    return SUCCESS;
}

API int __cudaLaunchKernel(const void *kernel, Dim grid, Dim block, void **arguments,
                           size_t shared) {
    return cudaLaunchKernel(kernel, grid, block, arguments, shared);
}

/* A launch's arguments may themselves launch kernels, so these make a stack. */
static __thread Configuration pushed[8];
static __thread size_t pushed_count;

API int __cudaPushCallConfiguration(Dim grid, Dim block, size_t shared, void *stream) {
    pushed[pushed_count++ % COUNT(pushed)] = (Configuration){grid, block, shared, stream};
    return SUCCESS;
}

API int __cudaPopCallConfiguration(Dim *grid, Dim *block, size_t *shared, void **stream) {
    const Configuration *launch = &pushed[--pushed_count % COUNT(pushed)];
    *grid = launch->grid;
    *block = launch->block;
    *shared = launch->shared;
    *stream = launch->stream;
    return SUCCESS;
}

/* ---- Questions about a kernel. Its real needs are inside its code, so these are modest. ---- */

typedef struct {
    size_t shared, constant, local;
    int most_threads, registers, ptx_capability, binary_capability;
    int caches_in_l1, most_dynamic_shared, shared_carveout;
} KernelAttributes;

API int cudaFuncGetAttributes(KernelAttributes *attributes, const void *function) {
    const Entry *code;
    int error = load_kernel(function, &code);
    if (error)
        return error;
    *attributes = (KernelAttributes){
        .most_threads = 1024,
        .registers = 32,
        .ptx_capability = code->capability,
        .binary_capability = code->capability,
        .most_dynamic_shared = 48 << 10,
    };
    return SUCCESS;
}

API int cudaFuncSetAttribute(const void *function) {
    const Entry *code;
    return load_kernel(function, &code);
}

API int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *function,
                                                      int threads) {
    const Entry *code;
    int error = load_kernel(function, &code);
    if (error)
        return error;
    const Card *card = visible_card(current_device);
    *blocks = card->threads_per_multiprocessor / (threads > 0 ? threads : 1);
    if (*blocks > card->blocks_per_multiprocessor)
        *blocks = card->blocks_per_multiprocessor;
    return SUCCESS;
}

API int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *function,
                                                               int threads) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads);
}

SUCCEEDS(cudaBindTexture)
SUCCEEDS(cudaUnbindTexture)
SUCCEEDS(cudaFuncSetCacheConfig)
