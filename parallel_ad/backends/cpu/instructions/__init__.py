"""The flat program of instructions over strided views, which the other stages work on."""
