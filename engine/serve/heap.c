#include "engine/serve/heap.h"

#include <stddef.h>

/* Of two heaps, either of which may be empty. */
static dc_heap_node *meld(dc_heap_node *a, dc_heap_node *b)
{
    if (!a || !b) return a ? a : b;
    dc_heap_node *root = a < b ? a : b, *child = a < b ? b : a;
    child->previous = root;
    child->next = root->child;
    if (root->child) root->child->previous = child;
    root->child = child;
    return root;
}

/* Takes the first off a list, as a heap of its own. */
static dc_heap_node *pop(dc_heap_node **list)
{
    dc_heap_node *first = *list;
    if (!first) return NULL;
    *list = first->next;
    first->next = first->previous = NULL;
    return first;
}

/* In pairs from the left, and then those from the right, which keeps the heap shallow. */
static dc_heap_node *meld_children(dc_heap_node *parent)
{
    dc_heap_node *pairs = NULL, *root = NULL;
    while (parent->child) {
        dc_heap_node *first = pop(&parent->child), *pair = meld(first, pop(&parent->child));
        pair->next = pairs;
        pairs = pair;
    }
    while (pairs)
        root = meld(root, pop(&pairs));
    return root;
}

dc_heap_node *dc_heap_add(dc_heap_node *root, dc_heap_node *node)
{
    return meld(root, node);
}

dc_heap_node *dc_heap_remove(dc_heap_node *root, dc_heap_node *node)
{
    dc_heap_node *orphans = meld_children(node), *previous = node->previous;
    if (node == root) return orphans;
    if (node->next) node->next->previous = previous;
    pop(previous->child == node ? &previous->child : &previous->next);
    return meld(root, orphans);
}
