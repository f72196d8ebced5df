import relume_conformance

test_conformance = relume_conformance.tests("mlx")
