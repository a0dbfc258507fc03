#!/bin/sh
# Passes if the test was shown a number of devices from $1 to $2.
echo "mask=$CUDA_VISIBLE_DEVICES"
count=$(echo "$CUDA_VISIBLE_DEVICES" | tr , ' ' | wc -w)
test "$count" -ge "$1" && test "$count" -le "$2"
