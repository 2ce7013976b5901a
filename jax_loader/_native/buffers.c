/* Where Python's buffers lie. It declares what it needs of the stable ABI, so building it takes no Python headers. */
#include <stdint.h>

typedef struct {
    void *address, *owner;
    intptr_t size, item_size;
    int read_only, rank;
    void *format, *shape, *strides, *suboffsets, *internal;
} Py_buffer;

void *PyList_GetItem(void *list, intptr_t index);
int PyObject_GetBuffer(void *object, Py_buffer *view, int flags);
void PyBuffer_Release(Py_buffer *view);

/* Needs the GIL. It stops at an item that is not a contiguous buffer, and leaves Python's error set. */
void locate_buffers(void *list, int64_t count, int64_t (*spans)[2]) {
    for (int64_t at = 0; at < count; at++) {
        Py_buffer view;
        void *item = PyList_GetItem(list, at);
        if (!item || PyObject_GetBuffer(item, &view, 0)) return;
        spans[at][0] = (intptr_t)view.address, spans[at][1] = view.size;
        PyBuffer_Release(&view);
    }
}
