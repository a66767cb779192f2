from tests.layers.conftest import compile_quickly as compile_quickly
