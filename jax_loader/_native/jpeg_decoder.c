/* Decodes a region of a JPEG with the libjpeg-turbo that Pillow has loaded. No Python binding can skip the rest.
 *
 * Machines seldom have libjpeg's headers, so this declares the beginnings of its two structures, which all its ABIs
 * share. The library itself checks the ABI's number and size.
 */
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#include "images.h"

enum { RGB = 2, ROWS_AT_ONCE = 16, COLUMNS_AROUND = 4 };

typedef struct Decoder Decoder;

typedef struct {
    void (*error_exit)(Decoder *), (*emit_message)(Decoder *, int), (*output_message)(Decoder *);
    void (*format_message)(Decoder *, char *);
    char rest[512];
} Errors;

struct Decoder {
    Errors *errors;
    void *memory, *progress, *on_error;
    int is_decompressor, state;
    void *source;
    unsigned width, height;
    int channels, colour_space, output_colour_space;
    unsigned scale_numerator, scale_denominator;
    double gamma;
    int options[12];
    unsigned output_width, output_height;
    char rest[1024];
};

/* In the order of `_LIBJPEG` in `library.py`. */
static struct {
    Errors *(*std_error)(Errors *);
    void (*create)(Decoder *, int abi, size_t size);
    void (*mem_src)(Decoder *, const uint8_t *, unsigned long);
    int (*read_header)(Decoder *, int);
    int (*start)(Decoder *);
    void (*crop_scanline)(Decoder *, unsigned *left, unsigned *width);
    unsigned (*skip_scanlines)(Decoder *, unsigned);
    unsigned (*read_scanlines)(Decoder *, uint8_t **, unsigned);
    void (*destroy)(Decoder *);
} jpeg;

static int abi, abi_size;

static void leave(Decoder *decoder) { longjmp(*(jmp_buf *)decoder->on_error, 1); }
/* Warnings are about damage that every viewer tolerates, and so does DALI. */
static void ignore(Decoder *decoder, int level) { (void)decoder, (void)level; }

static void create(Decoder *decoder, Errors *errors, jmp_buf *on_error) {
    decoder->errors = jpeg.std_error(errors), decoder->on_error = on_error;
    errors->error_exit = leave, errors->emit_message = ignore;
    jpeg.create(decoder, abi, abi_size);
}

static int has_abi(int number, int size) {
    Decoder decoder;
    Errors errors;
    jmp_buf on_error;
    abi = number, abi_size = size;
    if (setjmp(on_error)) return 0;
    create(&decoder, &errors, &on_error);
    jpeg.destroy(&decoder);
    return 1;
}

/* Call it once. It returns whether these functions are of a known ABI: that of wheels and Debian, or of conda. */
int use_libjpeg(void *const *functions) {
    memcpy(&jpeg, functions, sizeof jpeg);
    return has_abi(62, 632) || has_abi(80, 656);
}

static int read_region(Decoder *decoder, Region region, Image *decoded, uint8_t **memory) {
    if (region.stop[0] > decoder->output_height || region.stop[1] > decoder->output_width) return DAMAGED;
    /* Colour is interpolated between neighbours, so the columns at the edges of a crop come out differently. */
    unsigned left = larger(0, region.start[1] - COLUMNS_AROUND);
    unsigned width = smaller(decoder->output_width, region.stop[1] + COLUMNS_AROUND) - left;
    jpeg.crop_scanline(decoder, &left, &width);
    int64_t rows = region.stop[0] - region.start[0], stride = (int64_t)width * CHANNELS;
    if (!(*memory = malloc(rows * stride))) return NO_MEMORY;
    if (region.start[0]) jpeg.skip_scanlines(decoder, region.start[0]);
    for (int64_t done = 0, read; done < rows; done += read) {
        uint8_t *lines[ROWS_AT_ONCE];
        int64_t count = smaller(ROWS_AT_ONCE, rows - done);
        for (int64_t at = 0; at < count; at++) lines[at] = *memory + (done + at) * stride;
        if (!(read = jpeg.read_scanlines(decoder, lines, count))) return DAMAGED;
    }
    decoded->pixels = *memory + (region.start[1] - left) * CHANNELS, decoded->stride = stride;
    decoded->sides[0] = rows, decoded->sides[1] = region.stop[1] - region.start[1];
    return DONE;
}

/* `region` is in the pixels of the stored image, once that is reduced. The caller frees `memory`, come what may. */
int decode_jpeg(const Image *file, int reduction, Region region, Image *decoded, uint8_t **memory, char *message) {
    Decoder decoder;
    Errors errors;
    jmp_buf on_error;
    if (setjmp(on_error)) {
        errors.format_message(&decoder, message);
        jpeg.destroy(&decoder);
        return strstr(message, "Insufficient memory") ? NO_MEMORY : DAMAGED;
    }
    create(&decoder, &errors, &on_error);
    jpeg.mem_src(&decoder, file->pixels, file->file_size);
    jpeg.read_header(&decoder, 1);
    decoder.output_colour_space = RGB, decoder.scale_numerator = 1, decoder.scale_denominator = reduction;
    jpeg.start(&decoder);
    int status = read_region(&decoder, region, decoded, memory);
    jpeg.destroy(&decoder);
    return status;
}
