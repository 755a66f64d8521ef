/* row_id.h: names one row of one tap. Two runs are matched by tap, request and position. The rest
 * says where one run computed the row, and only a replay of that run repeats it. */
#ifndef DC_ROW_ID_H
#define DC_ROW_ID_H

typedef struct {
    int tap, request, position, rank;
    int step, row; /* for an output tap, `row` counts the step's outputs */
} dc_row_id;

#endif
