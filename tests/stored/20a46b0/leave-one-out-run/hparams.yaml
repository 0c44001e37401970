kind: langevin
