/* heap.h: a pairing heap of some elements of one array, which embed its nodes. The heap is its
 * root, the first of them, or NULL. Adding takes constant time, and removing is logarithmic in the
 * size of the heap, amortised. Both return the new root. */
#ifndef DC_HEAP_H
#define DC_HEAP_H

/* Zeroed is in no heap. */
typedef struct dc_heap_node dc_heap_node;
struct dc_heap_node {
    dc_heap_node *child, *next;
    dc_heap_node *previous; /* of a first child, its parent */
};

dc_heap_node *dc_heap_add(dc_heap_node *root, dc_heap_node *node);
dc_heap_node *dc_heap_remove(dc_heap_node *root, dc_heap_node *node);

#endif
