/* Makes rows of a batch. A JPEG is decoded only where its windows lie, and resized while it is in the core's cache. */
#include <stdlib.h>
#include <string.h>

#include "images.h"

/* Decoded pixels to leave for each pixel of the result, along each axis, so that the antialiased resize has enough. */
static const double MARGIN = 1.4;
/* Below this, entropy decoding takes most of the time, and reducing does not spare it. */
static const int64_t FEWEST_PIXELS_TO_REDUCE = 1 << 20;

/* By EXIF's number: whether to transpose the stored image, and then which axes to reverse. */
static const struct {
    int transposed, reversed[2];
} TURNS[9] = {[2] = {0, {0, 1}}, {0, {1, 1}}, {0, {1, 0}}, {1, {0, 0}}, {1, {0, 1}}, {1, {1, 1}}, {1, {1, 0}}};

static double shrinkage(const Image *view, int axis) {
    return (view->stop[axis] - view->start[axis]) / side_of(view->box, axis);
}

/* libjpeg can shrink an image by 2, 4 or 8 in the DCT. The view that shrinks least decides. */
static int reduction_for(const Image *views, int64_t count) {
    int reduction = views->sides[0] * views->sides[1] < FEWEST_PIXELS_TO_REDUCE ? 1 : 8;
    for (const Image *view = views; view < views + count; view++)
        for (int axis = 0; axis < 2; axis++)
            while (reduction > 1 && (!view->target->may_reduce || reduction * MARGIN > shrinkage(view, axis)))
                reduction /= 2;
    return reduction;
}

/* A window in a reduced image is not whole pixels, so it cannot be cut out. */
static int is_cut(const Image *view, int reduction) { return view->target->cut && reduction == 1; }

/* What the views' filters reach, in the pixels of the stored image once that is reduced. */
static Region region_for(const Image *views, int64_t count, int reduction) {
    Region region;
    for (int axis = 0; axis < 2; axis++) {
        int64_t side = views->sides[axis], start = side, stop = 0, stored = axis ^ TURNS[views->orientation].transposed;
        for (const Image *view = views; view < views + count; view++) {
            int64_t reach = is_cut(view, reduction) ? 0 : 2 * larger(shrinkage(view, axis) + 1, reduction) + 1;
            start = smaller(start, larger(0, view->start[axis] - reach));
            stop = larger(stop, smaller(side, view->stop[axis] + reach));
        }
        int reversed = TURNS[views->orientation].reversed[axis];
        region.start[stored] = (reversed ? side - stop : start) / reduction;
        region.stop[stored] = ((reversed ? side - start : stop) + reduction - 1) / reduction;
    }
    return region;
}

/* Copies the image into new `memory`, upright, and frees the old. */
static int turn_upright(Image *image, int64_t orientation, uint8_t **memory) {
    int64_t sides[2], steps[2], stored_steps[2] = {image->stride, CHANNELS};
    const uint8_t *first = image->pixels;
    for (int axis = 0; axis < 2; axis++) {
        int stored = axis ^ TURNS[orientation].transposed;
        sides[axis] = image->sides[stored], steps[axis] = stored_steps[stored];
        if (TURNS[orientation].reversed[axis]) first += (sides[axis] - 1) * steps[axis], steps[axis] = -steps[axis];
    }
    uint8_t *turned = malloc(sides[0] * sides[1] * CHANNELS), *next = turned;
    if (!turned) return NO_MEMORY;
    for (int64_t row = 0; row < sides[0]; row++)
        for (int64_t column = 0; column < sides[1]; column++, next += CHANNELS)
            memcpy(next, first + row * steps[0] + column * steps[1], CHANNELS);
    free(*memory);
    *image = (Image){.pixels = *memory = turned, .sides = {sides[0], sides[1]}, .stride = sides[1] * CHANNELS};
    return DONE;
}

/* The image with nothing around its window, which is whole pixels. */
static Image cut_out(Image image) {
    image.pixels += (int64_t)image.start[0] * image.stride + (int64_t)image.start[1] * CHANNELS;
    for (int axis = 0; axis < 2; axis++) {
        image.stop[axis] = image.sides[axis] = image.stop[axis] - image.start[axis];
        image.start[axis] = 0;
    }
    return image;
}

static int resize_view(Image view, int reduction) {
    if (is_cut(&view, reduction)) view = cut_out(view);
    return resize(&view);
}

/* The views are of one file. */
static int render_jpeg(const Image *views, int64_t count, char *message) {
    int reduction = reduction_for(views, count);
    int64_t orientation = views->orientation;
    Region region = region_for(views, count, reduction);
    Image image = {0};
    uint8_t *memory = NULL;
    int status = decode_jpeg(views, reduction, region, &image, &memory, message);
    if (status == DONE && orientation > 1) status = turn_upright(&image, orientation, &memory);
    for (const Image *view = views; status == DONE && view < views + count; view++) {
        for (int axis = 0; axis < 2; axis++) {
            /* A reduced image ends in part of a pixel, and turning it can bring that end first. */
            int stored = axis ^ TURNS[orientation].transposed, reversed = TURNS[orientation].reversed[axis];
            double origin = reversed ? (double)view->sides[axis] / reduction - region.stop[stored] : region.start[stored];
            image.start[axis] = view->start[axis] / reduction - origin;
            image.stop[axis] = view->stop[axis] / reduction - origin;
        }
        image.mirror = view->mirror, image.target = view->target, image.out = view->out, image.box = view->box;
        status = resize_view(image, reduction);
    }
    free(memory);
    return status;
}

typedef struct {
    int64_t row;
    char message[LONGEST_MESSAGE];
} Failure;

/* Makes `per_row` views of each of `rows` images. Each window and each box must be in bounds, and not empty. */
int render(const Image *images, int64_t rows, int64_t per_row, Failure *failure) {
    int status = DONE;
    for (int64_t row = 0; status == DONE && row < rows; row++, images += per_row) {
        failure->row = row;
        if (images->file_size) {
            status = render_jpeg(images, per_row, failure->message);
        } else {
            for (int64_t at = 0; status == DONE && at < per_row; at++) status = resize_view(images[at], 1);
        }
    }
    return status;
}
