"""Corrections that make current MuJoCo reproduce the dynamics of the versions that recorded the benchmarks' data."""

import functools
from importlib import resources
from typing import Any
from xml.etree import ElementTree

import mujoco
import numpy as np

CELL_SIZE = 4.0
WALL_HEIGHT = 2.0
RUNGE_KUTTA_WEIGHTS = np.array([1.0, 2.0, 2.0, 1.0]) / 6
# "G" is the goal's cell. The ant starts in the first free cell, whose centre is the origin.
MAZES = {
    "umaze": (
        "#####",
        "#...#",
        "###.#",
        "#G..#",
        "#####",
    ),
    "medium": (
        "########",
        "#..##..#",
        "#..#...#",
        "##...###",
        "#..#...#",
        "#.#..#.#",
        "#...#.G#",
        "########",
    ),
    "large": (
        "############",
        "#....#.....#",
        "#.##.#.#.#.#",
        "#......#...#",
        "#.####.###.#",
        "#..#.#.....#",
        "##.#.#.#.###",
        "#..#...#.G.#",
        "############",
    ),
}


def find_cell_centers(maze: str, symbol: str) -> list[tuple[float, float]]:
    """Return the (x, y) of every cell of `maze` that contains `symbol`."""
    return [
        (CELL_SIZE * (column - 1), CELL_SIZE * (row - 1))
        for row, line in enumerate(MAZES[maze])
        for column, cell in enumerate(line)
        if cell == symbol
    ]


@functools.cache
def build_model(xml_name: str, maze: str | None = None) -> mujoco.MjModel:
    """Compile one of Gymnasium's models with D4RL's physics. The result is shared, so copy it before use."""
    xml = ElementTree.fromstring((resources.files("gymnasium.envs.mujoco") / "assets" / xml_name).read_bytes())
    # MuJoCo warns that this attribute is deprecated when it parses it, so it is removed and applied below.
    total_mass = next(xml.iter("compiler")).attrib.pop("settotalmass", None)
    spec = mujoco.MjSpec.from_string(ElementTree.tostring(xml, encoding="unicode"))
    restore_legacy_inertias(spec, float(total_mass) if total_mass else None)
    if maze is not None:
        add_maze(spec, maze)
    model = spec.compile()
    restore_legacy_margins(model)
    return model


def restore_ogbench_physics(env: Any) -> None:
    """Give the ant of a new OGBench environment the dynamics of MuJoCo 3.1.6.

    OGBench's other robots have no contact margins, and no free body under the RK4 integrator.
    """
    from ogbench.locomaze.ant import AntEnv

    ant = env.unwrapped
    if not isinstance(ant, AntEnv):
        return
    model, data = ant.model, ant.data

    def step_simulation(control: np.ndarray, step_count: int) -> None:
        data.ctrl[:] = control
        step_with_legacy_rk4(model, data, step_count)

    restore_legacy_margins(model)
    ant._step_mujoco_simulation = step_simulation


def restore_legacy_margins(model: mujoco.MjModel) -> None:
    """A contact's margin was the maximum of its geoms' margins (equal here); since MuJoCo 3.5 it is the sum."""
    model.geom_margin[:] /= 2
    model.body_margin[:] /= 2


def restore_legacy_inertias(spec: mujoco.MjSpec, total_mass: float | None) -> None:
    """Before MuJoCo 2.1.2, a capsule had the mass and inertia of a cylinder, longer by half its radius at each end."""
    capsule_model = spec.copy().compile()
    cylinder_spec = spec.copy()
    for geom, compiled in zip(cylinder_spec.geoms, map(capsule_model.geom, range(capsule_model.ngeom))):
        if geom.type == mujoco.mjtGeom.mjGEOM_CAPSULE:
            radius, half_length, _ = compiled.size
            geom.type = mujoco.mjtGeom.mjGEOM_CYLINDER
            geom.fromto[0] = float("nan")  # NaN means unset, so that the size and pose below apply.
            geom.size = [radius, half_length + radius / 2, 0.0]
            geom.pos = compiled.pos
            geom.quat = compiled.quat
            geom.alt.type = mujoco.mjtOrientation.mjORIENTATION_QUAT
    cylinder_model = cylinder_spec.compile()
    scale = total_mass / cylinder_model.body_mass.sum() if total_mass else 1.0

    spec.compiler.inertiafromgeom = mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_FALSE
    for index, body in enumerate(spec.bodies[1:], start=1):
        body.explicitinertial = True
        body.mass = scale * cylinder_model.body_mass[index]
        body.inertia = scale * cylinder_model.body_inertia[index]
        body.ipos = cylinder_model.body_ipos[index]
        body.iquat = cylinder_model.body_iquat[index]


def add_maze(spec: mujoco.MjSpec, maze: str) -> None:
    """Convert Gymnasium's ant to D4RL's, which has a lower gear ratio and a longer time step, and add the walls."""
    spec.option.timestep = 0.02
    for actuator in spec.actuators:
        actuator.gear[0] = 30.0
    for x, y in find_cell_centers(maze, "#"):
        spec.worldbody.add_geom(
            type=mujoco.mjtGeom.mjGEOM_BOX,
            pos=[x, y, WALL_HEIGHT / 2],
            size=[CELL_SIZE / 2, CELL_SIZE / 2, WALL_HEIGHT / 2],
            conaffinity=1,
            rgba=[0.7, 0.5, 0.3, 1.0],
        )
    for geom in spec.geoms:
        geom.solimp[:3] = [0.8, 0.8, 0.01]


def step_with_legacy_rk4(model: mujoco.MjModel, data: mujoco.MjData, step_count: int) -> None:
    """Step as the RK4 integrator did before MuJoCo 4.0, which changed how a free body's rotation is integrated.

    The difference is tiny, but moves the instant at which a foot lands, and so changes some velocities by 0.1 or more.
    On one core of an AMD EPYC, AntMaze makes 4,650 steps per second with this function. With `mj_step` it makes 5,880,
    but 3.5% of the recorded steps have an error above 0.001.
    """
    timestep = model.opt.timestep
    qpos, qvel, qacc = data.qpos, data.qvel, data.qacc
    velocities, accelerations = np.empty((2, 4, model.nv))  # at each of the four stages
    for _ in range(step_count):
        start = qpos.copy()
        velocities[0] = qvel
        mujoco.mj_forward(model, data)
        accelerations[0] = qacc
        for stage, interval in enumerate((timestep / 2, timestep / 2, timestep), start=1):
            mujoco.mj_integratePos(model, qpos, qvel, interval)
            qvel[:] = velocities[stage] = velocities[0] + interval * qacc
            mujoco.mj_forward(model, data)
            accelerations[stage] = qacc
            qpos[:] = start
        mujoco.mj_integratePos(model, qpos, RUNGE_KUTTA_WEIGHTS.dot(velocities), timestep)
        qvel[:] = velocities[0] + timestep * RUNGE_KUTTA_WEIGHTS.dot(accelerations)
        data.qacc_warmstart[:] = qacc
    data.time += step_count * timestep
