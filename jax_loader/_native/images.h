/* What the files that decode and resize images share. */
#include <stdint.h>

enum { CHANNELS = 3, LONGEST_MESSAGE = 200 };
enum { DONE, NO_MEMORY, DAMAGED };

typedef struct {
    int64_t start[2], stop[2];
} Region;

/* Pairs hold the vertical axis, and then the horizontal one. `vision/_resample.py` declares the next two too. */
typedef struct {
    int64_t sides[2], cubic, cut, may_reduce, plain, as_torch;
    int64_t item_size;
    const void *table; /* For float32, a line of means and one of scales. For 16 bits, each channel's 256 results. */
    const uint8_t *border; /* A line of the colour around a letterboxed image. */
} Target;

typedef struct {
    const uint8_t *pixels; /* RGB, or else a JPEG file of `file_size` bytes. */
    int64_t file_size, orientation;
    int64_t sides[2], stride, mirror;
    double start[2], stop[2]; /* The window to resize. */
    const Target *target;
    uint8_t *out; /* The result, which has the target's sides. */
    Region box; /* The part of it that the window fills. */
} Image;

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t side_of(Region region, int axis) { return region.stop[axis] - region.start[axis]; }

int resize(const Image *image);
int decode_jpeg(const Image *file, int reduction, Region region, Image *decoded, uint8_t **memory, char *message);
